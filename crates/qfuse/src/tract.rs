//! Plugs tract into the runtime. Neither crate knows the other, so that editing a kernel rebuilds no importer.

use crate::Options;
use anyhow::Result;
use qfuse_fallback::Kernel;
use qfuse_ir::{Foreign, Graph, Op};
use qfuse_runtime::{Cpu, Fallback, ForeignKernel};

/// The fallback of this crate's functions, unless [`Cpu::fallback`] names another.
#[derive(Debug)]
pub struct Tract;

impl Tract {
    pub fn is_needed_by(graph: &Graph) -> bool {
        let needs = |op: &Op| matches!(op, Op::Foreign(_)) || op.bodies().iter().any(Self::is_needed_by);
        graph.nodes().any(|node| needs(&graph[node].op))
    }
}

impl Fallback for Tract {
    fn prepare(&self, foreign: &Foreign, _: Cpu) -> Result<ForeignKernel> {
        let kernel = Kernel::new(foreign)?;
        Ok(Box::new(move |operands| kernel.run(operands)))
    }
}

impl Options {
    pub(crate) fn with_fallback(&self) -> Self {
        Self { cpu: Cpu { fallback: self.cpu.fallback.or(Some(&Tract)), ..self.cpu }, ..self.clone() }
    }
}
