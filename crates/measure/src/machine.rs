use anyhow::Result;
use qfuse_cuda::Target;
use qfuse_ir::Graph;
use qfuse_runtime::{Cpu, Session};
use std::fmt;

/// What a compiled model runs on.
#[derive(Clone, Copy, Debug, Default)]
pub struct Machine {
    pub target: Target,
    /// On a GPU, float layers and attentions multiply f16 numbers and sum in f32.
    pub f16: bool,
    pub cpu: Cpu,
}

impl Machine {
    pub fn open(&self, graph: &Graph) -> Result<Session> {
        self.target.open(graph, self.cpu, self.f16)
    }
}

impl fmt::Display for Machine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.target {
            Target::Cpu => write!(f, "{}, {} threads", self.cpu.isa, self.cpu.threads),
            target => target.fmt(f),
        }
    }
}
