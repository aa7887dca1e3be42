//! Runs a graph's stages in turn, and hands their values on through the host.

use crate::Cuda;
use crate::region::{Gpu, Region};
use crate::stages::{Placement, Stage};
use anyhow::{Result, ensure};
use itertools::Itertools;
use qfuse_ir::{Graph, Padding, Tensor, TensorView, Value};
use qfuse_runtime::{Backend, Cpu, Output, Profile, Session};
use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

enum Runner {
    Cpu(Session),
    Gpu(Box<Mutex<Region>>),
}

type Stages = Arc<[(Stage, Runner)]>;

pub(crate) struct Pipeline {
    graph: Graph,
    placement: Placement,
    cpu: Cpu,
    /// For each set of requested outputs.
    stages: Mutex<HashMap<Vec<usize>, Stages>>,
    /// Calls take turns on it.
    gpu: Mutex<Gpu>,
}

impl Pipeline {
    pub fn new(graph: &Graph, cuda: Cuda, cpu: Cpu) -> Result<Self> {
        let (gpu, placement) = (Mutex::new(Gpu::open(cuda)?), Placement::new(graph));
        let pipeline = Self { graph: graph.clone(), placement, cpu, stages: Mutex::default(), gpu };
        pipeline.stages(&pipeline.all_outputs())?;
        Ok(pipeline)
    }

    fn all_outputs(&self) -> Vec<usize> {
        (0..self.graph.outputs.len()).collect()
    }

    fn stages(&self, outputs: &[usize]) -> Result<Stages> {
        let mut known = self.stages.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(stages) = known.get(outputs) {
            return Ok(stages.clone());
        }
        let values = outputs.iter().map(|&output| self.graph.outputs[output].1).collect_vec();
        let stages = self.placement.stages(&self.graph, &values);
        let (padding, is_whole) = (self.graph.padding, stages.len() == 1);
        ensure!(
            is_whole || padding != Padding::Skip,
            "on a GPU, only a model that runs there in one piece can skip padding"
        );
        let prepare = |(index, mut stage): (usize, Stage)| -> Result<_> {
            stage.part.graph.padding = padding;
            let runner = match stage.on_gpu {
                true => Runner::Gpu(Box::new(Region::new(&stage.part.graph, [known.len(), index], self.cpu)?.into())),
                false => Runner::Cpu(Session::new(&stage.part.graph, self.cpu)?),
            };
            Ok((stage, runner))
        };
        let stages: Stages = stages.into_iter().enumerate().map(prepare).try_collect()?;
        known.insert(outputs.to_vec(), stages.clone());
        Ok(stages)
    }

    fn run_stage(
        &self,
        (stage, runner): &(Stage, Runner),
        inputs: &[TensorView],
        profile: Option<&mut Profile>,
        take: &mut dyn FnMut(Output),
    ) -> Result<()> {
        let own = match runner {
            Runner::Cpu(session) => {
                let named =
                    session.inputs().iter().map(|port| port.name.as_str()).zip(inputs.iter().copied()).collect_vec();
                session.run_with(&named, None, take)?;
                let feed = || named.iter().map(|(name, view)| (name.to_string(), view.to_tensor())).collect_vec();
                profile.is_some().then(|| session.profile(&feed()))
            }
            Runner::Gpu(region) => {
                let mut gpu = self.gpu.lock().unwrap_or_else(PoisonError::into_inner);
                gpu.run(&mut region.lock().unwrap_or_else(PoisonError::into_inner), &stage.part.graph, inputs, take)?;
                profile.is_some().then(|| gpu.profile_last())
            }
        };
        if let Some((profile, own)) = profile.zip(own.transpose()?) {
            profile.device = [profile.device, own.device].into_iter().flatten().sum1();
            for mut span in own.spans {
                span.node = stage.part.sources[span.node].index();
                profile.spans.push(span);
            }
        }
        Ok(())
    }

    fn call(
        &self,
        inputs: &[TensorView],
        outputs: &[usize],
        mut profile: Option<&mut Profile>,
        take: &mut dyn FnMut(Output),
    ) -> Result<()> {
        let stages = self.stages(outputs)?;
        if let [only] = &stages[..] {
            return self.run_stage(only, inputs, profile, take);
        }
        let mut values: HashMap<Value, Tensor> = HashMap::new();
        for stage in stages.iter() {
            let taken = stage.0.part.taken.iter().map(|value| values[value].view());
            let (all, mut results) = (inputs.iter().copied().chain(taken).collect_vec(), vec![]);
            self.run_stage(stage, &all, profile.as_deref_mut(), &mut |output| results.push(output.into_tensor()))?;
            values.extend(stage.0.given.iter().copied().zip(results));
        }
        outputs.iter().for_each(|&output| take(Output::Borrowed(values[&self.graph.outputs[output].1].view())));
        Ok(())
    }
}

impl Backend for Pipeline {
    fn run(&self, inputs: &[TensorView], outputs: &[usize], take: &mut dyn FnMut(Output)) -> Result<()> {
        self.call(inputs, outputs, None, take)
    }

    fn profile(&self, inputs: &[TensorView]) -> Result<Profile> {
        let mut profile = Profile::default();
        self.call(inputs, &self.all_outputs(), Some(&mut profile), &mut |_| {})?;
        Ok(profile)
    }
}
