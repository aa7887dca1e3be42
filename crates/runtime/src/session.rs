use crate::host::Host;
use crate::{Backend, Fallback, Isa, Output, Profile, inputs};
use anyhow::{Context, Result};
use itertools::Itertools;
use qfuse_ir::{Engine, Feed, Graph, Port, Prepared, Tensor, TensorView};
use smallvec::SmallVec;
use std::{any::Any, num::NonZero};

/// How to use the processor.
#[derive(Clone, Copy, Debug)]
pub struct Cpu {
    pub isa: Isa,
    pub threads: NonZero<usize>,
    /// Without one, graphs that have foreign operators are refused.
    pub fallback: Option<&'static dyn Fallback>,
}

impl Cpu {
    /// The defaults are the best instruction set, and as many threads as the process may run at once.
    /// More than that would only wait for each other, and are not started.
    pub fn new(isa: Option<Isa>, threads: Option<NonZero<usize>>) -> Self {
        let threads = threads.into_iter().chain(std::thread::available_parallelism()).min();
        Self { isa: isa.unwrap_or_else(Isa::best), threads: threads.unwrap_or(NonZero::<usize>::MIN), fallback: None }
    }

    /// Multiply-adds a second, in 8-bit integers or in f32, with all threads at work.
    pub fn peak_rate(self, integer: bool) -> f64 {
        let threads = self.threads.min(Self::default().threads).get();
        let median = || (0..31).map(|_| crate::peak_rate(self.isa, integer)).sorted_by(f64::total_cmp).nth(15);
        std::thread::scope(|scope| {
            let all = (0..threads).map(|_| scope.spawn(median)).collect_vec();
            all.into_iter().filter_map(|thread| thread.join().ok()?).sum()
        })
    }
}

impl Default for Cpu {
    fn default() -> Self {
        Self::new(None, None)
    }
}

impl Engine for Cpu {
    fn prepare(&self, graph: &Graph) -> Result<Prepared<'_>> {
        // A graph without inputs is one folded node, for which starting threads costs more than it saves.
        let threads = if graph.inputs().next().is_some() { self.threads } else { NonZero::<usize>::MIN };
        let session = Session::new(graph, Self { threads, ..*self })?;
        Ok(Box::new(move |feed| Ok(session.run(feed)?.into_iter().map(|(_, tensor)| tensor).collect())))
    }
}

/// A graph made ready to run. Any number of threads may call it at once.
pub struct Session {
    inputs: Vec<Port>,
    outputs: Vec<Port>,
    backend: Box<dyn Backend>,
}

impl Session {
    /// On this processor.
    pub fn new(graph: &Graph, cpu: Cpu) -> Result<Self> {
        Ok(Self::on(graph, Host::new(graph, cpu)?))
    }

    /// On a back end that was made for this graph.
    pub fn on(graph: &Graph, backend: impl Backend) -> Self {
        Self {
            inputs: graph.inputs().map(|(_, port)| port.clone()).collect(),
            outputs: graph.output_ports(),
            backend: Box::new(backend),
        }
    }

    pub fn inputs(&self) -> &[Port] {
        &self.inputs
    }

    pub fn outputs(&self) -> &[Port] {
        &self.outputs
    }

    pub(crate) fn host(&self) -> Result<&Host> {
        (&*self.backend as &dyn Any).downcast_ref().context("only a session on the CPU can do this")
    }

    /// Computes every output.
    pub fn run(&self, feed: &[(String, Tensor)]) -> Result<Feed> {
        let outputs = self.run_views(&views(feed), None)?;
        Ok(self.outputs().iter().map(|port| port.name.clone()).zip(outputs).collect())
    }

    /// Computes the named outputs, or all of them, from borrowed inputs. Work that they do not need is skipped.
    pub fn run_views(&self, inputs: &[(&str, TensorView)], outputs: Option<&[&str]>) -> Result<Vec<Tensor>> {
        let mut tensors = vec![];
        self.run_with(inputs, outputs, |output| tensors.push(output.into_tensor()))?;
        Ok(tensors)
    }

    /// Like [`Self::run_views`], but passes each output to `take`, and so copies none of them.
    pub fn run_with(
        &self,
        inputs: &[(&str, TensorView)],
        outputs: Option<&[&str]>,
        mut take: impl FnMut(Output),
    ) -> Result<()> {
        let inputs = inputs::bind(&self.inputs, inputs)?;
        let position = |name: &&str| {
            let known = self.outputs().iter().map(|port| &port.name);
            let unknown = || format!("the model has no output '{name}'; it has '{}'", known.clone().format("', '"));
            known.clone().position(|known| known == name).with_context(unknown)
        };
        let wanted: SmallVec<[usize; 16]> = match outputs {
            Some(names) => names.iter().map(position).try_collect()?,
            None => (0..self.outputs().len()).collect(),
        };
        self.backend.run(&inputs, &wanted, &mut take)
    }

    /// Runs, and gives the time of each node of the graph.
    pub fn profile(&self, feed: &[(String, Tensor)]) -> Result<Profile> {
        self.backend.profile(&inputs::bind(&self.inputs, &views(feed))?)
    }

    /// Runs on the CPU target, and gives the multiply-adds of each node's products.
    pub fn multiply_adds(&self, feed: &[(String, Tensor)]) -> Result<Vec<u64>> {
        let nodes = self.host()?.measure(&inputs::bind(&self.inputs, &views(feed))?)?;
        Ok(nodes.into_iter().map(|node| node.multiply_adds).collect())
    }
}

fn views(feed: &[(String, Tensor)]) -> Vec<(&str, TensorView<'_>)> {
    feed.iter().map(|(name, tensor)| (name.as_str(), tensor.view())).collect()
}
