//! The CPU as a back end: an immutable program, a plan for each set of requested outputs, and a pool of workspaces, one
//! for each call in flight.

use crate::cpu::Threads;
use crate::workspace::{Measured, Workspace};
use crate::{Backend, Cpu, Output, Profile, Span, plan::Plan, program::Program};
use anyhow::{Result, ensure};
use qfuse_ir::{Graph, TensorView};
use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

const MOST_THREADS: usize = 1024;
/// There is one for each list of outputs that callers ask for.
const MOST_PLANS: usize = 64;

pub(crate) struct Host {
    pub program: Program,
    pub threads: Threads,
    plans: Mutex<HashMap<Vec<usize>, Arc<Plan>>>,
    idle: Mutex<Vec<Workspace>>,
}

/// Neither cache can be left half-changed, so a panic in another call is no reason to stop.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Host {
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

    fn call(
        &self,
        inputs: &[TensorView],
        outputs: &[usize],
        times: Option<&mut [Measured]>,
        take: impl FnMut(Output),
    ) -> Result<()> {
        let plan = self.plan(outputs);
        let idle = lock(&self.idle).pop();
        let mut workspace = idle.unwrap_or_else(|| Workspace::new(&self.program, &self.threads));
        let result = workspace.run(&self.program, &plan, inputs, times, take);
        lock(&self.idle).push(workspace);
        result
    }

    /// Runs once, and gives what each node took.
    pub fn measure(&self, inputs: &[TensorView]) -> Result<Vec<Measured>> {
        let mut nodes = vec![Measured::default(); self.program.steps.len()];
        self.call(inputs, &(0..self.program.outputs.len()).collect::<Vec<_>>(), Some(&mut nodes), |_| {})?;
        Ok(nodes)
    }

    fn plan(&self, outputs: &[usize]) -> Arc<Plan> {
        let mut plans = lock(&self.plans);
        if let Some(plan) = plans.get(outputs) {
            return plan.clone();
        }
        if plans.len() == MOST_PLANS {
            plans.clear();
        }
        let plan = Arc::new(Plan::new(&self.program, outputs));
        plans.insert(outputs.to_vec(), plan.clone());
        plan
    }
}

impl Backend for Host {
    fn run(&self, inputs: &[TensorView], outputs: &[usize], take: &mut dyn FnMut(Output)) -> Result<()> {
        self.call(inputs, outputs, None, take)
    }

    fn profile(&self, inputs: &[TensorView]) -> Result<Profile> {
        let spans = self.measure(inputs)?.into_iter().enumerate().map(|(node, Measured { time, .. })| Span {
            node,
            launch: None,
            time,
        });
        Ok(Profile { spans: spans.collect(), device: None })
    }
}
