use crate::Cpu;
use anyhow::Result;
use qfuse_ir::{Foreign, Tensor, TensorView};

/// Takes a foreign operator's operands, absent ones included, and gives its results.
pub type ForeignKernel = Box<dyn Fn(&[Option<TensorView>]) -> Result<Vec<Tensor>> + Send + Sync>;

/// Runs the operators that have no kernel here. The runtime itself links nothing that does.
pub trait Fallback: std::fmt::Debug + Sync {
    fn prepare(&self, foreign: &Foreign, cpu: Cpu) -> Result<ForeignKernel>;
}
