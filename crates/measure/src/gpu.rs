//! What the CUDA target changes in a report.

use crate::{Machine, report::Kernel};
use qfuse_cuda::{Cuda, Placement};
use qfuse_ir::{Graph, NodeId, Op, Port, Value};
use serde::Serialize;

#[derive(Clone, Debug, Serialize)]
pub struct Transfer {
    /// An input, an output, or the node that makes it.
    pub value: String,
    #[serde(rename = "type")]
    pub ty: String,
    pub to: &'static str,
}

/// A graph under the CUDA target.
pub(crate) struct OnGpu {
    cuda: Cuda,
    placement: Placement,
}

impl OnGpu {
    pub fn new(graph: &Graph, machine: Machine) -> Option<Self> {
        Some(Self { cuda: machine.target.cuda(machine.f16).ok()??, placement: Placement::new(graph) })
    }

    pub fn copies(&self, graph: &Graph) -> Vec<Transfer> {
        let name =
            |value: Value| match (&graph[value.node].op, graph.outputs.iter().find(|(_, output)| *output == value)) {
                (Op::Input(Port { name, .. }), _) | (_, Some((name, _))) => name.clone(),
                (op, None) => graph[value.node].origin.names().last().unwrap_or(op.name()).into(),
            };
        let transfer = |qfuse_cuda::Transfer { value, to_gpu }| Transfer {
            value: name(value),
            ty: graph[value].to_string(),
            to: if to_gpu { "cuda" } else { "cpu" },
        };
        self.placement.copies(graph).into_iter().map(transfer).collect()
    }
}

impl Kernel {
    pub(crate) fn placed(graph: &Graph, id: NodeId, gpu: Option<&OnGpu>) -> Self {
        let kernel = Self::new(graph, id);
        let Some(OnGpu { cuda, .. }) = gpu.filter(|gpu| gpu.placement.is_on_gpu(id)) else { return kernel };
        let precision = cuda.precision(graph, id).map_or(kernel.precision, |dtype| dtype.to_string());
        Self { device: "cuda", precision, ..kernel }
    }
}
