//! The CUDA back end. It needs no CUDA to build: the driver and NVRTC are loaded when a session is made.
//!
//! A graph is cut into stages for the GPU and for the CPU. For each new set of input shapes, a GPU stage has its sizes
//! fixed, is lowered to launches of generated kernels, and is captured as a CUDA graph, which later calls replay.

mod array;
mod device;
mod fixed;
mod launch;
mod lower;
mod memory;
mod nvrtc;
mod packed;
mod pipeline;
mod region;
mod replay;
mod stages;
mod target;
mod weights;

pub use launch::Kernel;
pub use nvrtc::compile;
pub use stages::{Placement, Transfer};
pub use target::Target;

use anyhow::Result;
use qfuse_ir::{DType, Graph, NodeId, Op, Products, Tensor};
use qfuse_runtime::{Cpu, Session};

/// How to use the GPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cuda {
    /// Float layers and attentions multiply f16 numbers, and sum in f32.
    pub f16: bool,
    /// Keeps to the kernels that every card from Ampere on has.
    pub portable: bool,
}

/// What lowering needs to know of a card.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Card {
    /// Its compute capability, as in 90 for 9.0.
    pub capability: u32,
    pub multiprocessors: usize,
}

impl Cuda {
    /// Makes a graph ready to run on the first visible GPU. Nodes that have no kernel there run on `cpu`.
    pub fn open(self, graph: &Graph, cpu: Cpu) -> Result<Session> {
        Ok(Session::on(graph, pipeline::Pipeline::new(graph, self, cpu)?))
    }

    /// What a node multiplies on the GPU, where that is not what the graph says.
    pub fn precision(self, graph: &Graph, node: NodeId) -> Option<DType> {
        let is_float = || graph.operands(node)[0].is_some_and(|x| graph[x].dtype == DType::F32);
        match &graph[node].op {
            // bf16 is finer than these codes, and needs no pass to find their scales.
            Op::Attention(how) if how.products == Products::Int8 => Some(DType::BF16),
            Op::Attention(how) if how.products == Products::Float && self.f16 => Some(DType::F16),
            Op::Linear(_) | Op::Convolve(_) if self.f16 && is_float() => Some(DType::F16),
            _ => None,
        }
    }

    /// The kernels that a call would launch on a card, in order, for a graph that runs there whole. It needs no GPU.
    pub fn kernels(self, graph: &Graph, feed: &[(String, Tensor)], card: Card) -> Result<Vec<Kernel>> {
        let inputs = feed.iter().map(|(_, tensor)| tensor.view()).collect::<Vec<_>>();
        let mut region = region::Region::new(graph, [0; 2], Cpu::default())?;
        let call = region.call(graph, &inputs)?;
        let lowered = region.lower(graph, &call, self, card)?;
        Ok(lowered.launches.iter().map(launch::Launch::kernel).collect())
    }
}
