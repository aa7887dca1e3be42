use crate::cpu::Threads;
use crate::{Fallback, Isa, Output, inputs, plan::Plan, program::Program, workspace::Workspace};
use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use qfuse_ir::{Engine, Feed, Graph, Port, Prepared, Tensor, TensorView};
use smallvec::SmallVec;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{collections::HashMap, num::NonZero, time::Duration};

const MOST_THREADS: usize = 1024;

/// How to use the processor.
#[derive(Clone, Copy, Debug)]
pub struct Cpu {
    pub isa: Isa,
    pub threads: NonZero<usize>,
    /// Without one, graphs that have foreign operators are refused.
    pub fallback: Option<&'static dyn Fallback>,
}

impl Cpu {
    /// The defaults are the best instruction set, and as many threads as the process may run.
    pub fn new(isa: Option<Isa>, threads: Option<NonZero<usize>>) -> Self {
        let threads = threads.or_else(|| std::thread::available_parallelism().ok());
        Self { isa: isa.unwrap_or_else(Isa::best), threads: threads.unwrap_or(NonZero::<usize>::MIN), fallback: None }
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

/// A graph made ready for this processor. Any number of threads may call it at once.
pub struct Session {
    pub(crate) program: Program,
    pub(crate) threads: Threads,
    plans: Mutex<HashMap<Vec<usize>, Arc<Plan>>>,
    idle: Mutex<Vec<Workspace>>,
}

/// Neither cache can be left half-changed, so a panic in another call is no reason to stop.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Session {
    pub fn new(graph: &Graph, cpu: Cpu) -> Result<Self> {
        ensure!(
            cpu.threads.get() <= MOST_THREADS,
            "{} threads were asked for; the limit is {MOST_THREADS}",
            cpu.threads
        );
        let threads = Threads::new(cpu.threads.get())?;
        Ok(Self {
            program: Program::new(graph, cpu, &threads)?,
            threads,
            plans: Mutex::default(),
            idle: Mutex::default(),
        })
    }

    pub fn inputs(&self) -> &[Port] {
        &self.program.inputs
    }

    pub fn outputs(&self) -> &[Port] {
        &self.program.outputs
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
        take: impl FnMut(Output),
    ) -> Result<()> {
        self.call(inputs, outputs, None, take)
    }

    /// Runs once and gives the time of each node of the graph, by its index.
    pub fn profile(&self, feed: &[(String, Tensor)]) -> Result<Vec<Duration>> {
        let mut times = vec![Duration::ZERO; self.program.steps.len()];
        self.call(&views(feed), None, Some(&mut times), |_| {})?;
        Ok(times)
    }

    fn call(
        &self,
        inputs: &[(&str, TensorView)],
        outputs: Option<&[&str]>,
        times: Option<&mut [Duration]>,
        take: impl FnMut(Output),
    ) -> Result<()> {
        let inputs = inputs::bind(self.inputs(), inputs)?;
        let plan = self.plan(outputs)?;
        let idle = lock(&self.idle).pop();
        let mut workspace = idle.unwrap_or_else(|| Workspace::new(&self.program, &self.threads));
        let result = workspace.run(&self.program, &plan, &inputs, times, take);
        lock(&self.idle).push(workspace);
        result
    }

    fn plan(&self, outputs: Option<&[&str]>) -> Result<Arc<Plan>> {
        let position = |name: &&str| {
            let known = self.outputs().iter().map(|port| &port.name);
            let unknown = || format!("the model has no output '{name}'; it has '{}'", known.clone().format("', '"));
            known.clone().position(|known| known == name).with_context(unknown)
        };
        let wanted: SmallVec<[usize; 16]> = match outputs {
            Some(names) => names.iter().map(position).try_collect()?,
            None => (0..self.outputs().len()).collect(),
        };
        let mut plans = lock(&self.plans);
        if let Some(plan) = plans.get(&wanted[..]) {
            return Ok(plan.clone());
        }
        let plan = Arc::new(Plan::new(&self.program, &wanted));
        plans.insert(wanted.to_vec(), plan.clone());
        Ok(plan)
    }
}

fn views(feed: &[(String, Tensor)]) -> Vec<(&str, TensorView<'_>)> {
    feed.iter().map(|(name, tensor)| (name.as_str(), tensor.view())).collect()
}
