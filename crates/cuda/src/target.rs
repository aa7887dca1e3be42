use crate::Cuda;
use anyhow::{Result, ensure};
use qfuse_ir::Graph;
use qfuse_runtime::{Cpu, Session};

/// Where a model runs. A `.qf` is the same for all.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, strum::Display, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "kebab-case")]
pub enum Target {
    #[default]
    Cpu,
    /// The first visible NVIDIA GPU.
    Cuda,
    /// The same, with only the kernels that every card from Ampere on has.
    CudaPortable,
}

impl Target {
    /// `None` for the CPU.
    pub fn cuda(self, f16: bool) -> Result<Option<Cuda>> {
        ensure!(self != Self::Cpu || !f16, "f16 is for the CUDA target alone");
        Ok((self != Self::Cpu).then_some(Cuda { f16, portable: self == Self::CudaPortable }))
    }

    pub fn open(self, graph: &Graph, cpu: Cpu, f16: bool) -> Result<Session> {
        self.cuda(f16)?.map_or_else(|| Session::new(graph, cpu), |cuda| cuda.open(graph, cpu))
    }
}
