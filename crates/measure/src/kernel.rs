//! One kernel, as users see it.

use itertools::Itertools;
use qfuse_ir::fused::Form;
use qfuse_ir::{BlockFormat, DType, Graph, NodeId, NormKind, Op, Products};
use serde::Serialize;

#[derive(Clone, Debug, Serialize)]
pub struct Kernel {
    pub op: String,
    pub family: Family,
    /// The module or ONNX node that says best where in the model it is.
    pub title: String,
    /// What its products multiply. Without products, the codes that it gives, or else the type of its result.
    pub precision: String,
    /// `cpu` or `cuda`.
    pub device: &'static str,
    /// The type of the first result.
    pub result: String,
    /// The ONNX nodes that it covers.
    pub nodes: Vec<String>,
    /// Their PyTorch modules, where the file says.
    pub modules: Vec<String>,
    pub rules: Vec<String>,
    /// What the plain operators that it replaces would write, less what it writes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bytes_saved: Option<i64>,
    /// Over one pass through the inputs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub median_ms: Option<f64>,
    /// For a quantized kernel, that of the worst output when everything else runs in float.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub snr_db: Option<f64>,
}

impl Kernel {
    /// The name of a kernel, less what it says of precision.
    pub fn kind(graph: &Graph, id: NodeId) -> String {
        let (node, operands) = (&graph[id], graph.operands(id));
        let has = |operand: usize| operands[operand].is_some();
        let norm = |kind: NormKind, prefix: &str| match kind {
            NormKind::Layer | NormKind::Rms => format!("{prefix}norm"),
            NormKind::Identity => if prefix.is_empty() { "tokens" } else { "add" }.into(),
            NormKind::SiluMul => "silu-mul".into(),
            NormKind::Softmax => "softmax".into(),
        };
        match &node.op {
            Op::Linear(how) => {
                let name = if let Form::Convolution(_) = how.form { "conv" } else { "linear" };
                [name]
                    .into_iter()
                    .chain([how.activation, how.last_activation].into_iter().flatten().map(Into::into))
                    .join("-")
            }
            Op::Heads(_) => if has(1) { "rotary" } else { "append" }.into(),
            Op::Normalize { kind, .. } => norm(*kind, ""),
            Op::Norm(how) => norm(how.kind, if has(1) { "residual-" } else { "" }),
            Op::Embed(how) => norm(how.kind, if [1, 5, 9].into_iter().any(has) { "embedding-" } else { "residual-" }),
            Op::Foreign(foreign) => format!("tract:{}", foreign.operator),
            op => op.name().into(),
        }
    }

    pub fn new(graph: &Graph, id: NodeId) -> Self {
        let (node, operands) = (&graph[id], graph.operands(id));
        let op = match &node.op {
            Op::Attention(how) if how.products != Products::Float => "qop-attention".into(),
            _ => Self::kind(graph, id),
        };
        let label = |dtype: DType| match dtype {
            DType::U8 | DType::I8 => "int8".into(),
            _ if dtype.is_byte_code() => "fp8".into(),
            _ => dtype.to_string(),
        };
        let codes = node.types.iter().map(|ty| ty.dtype).find(|dtype| dtype.is_byte_code());
        let precision = match (&node.op, operands.first()) {
            (Op::Attention(how), _) => match how.products {
                Products::Float => label(DType::F32),
                Products::Int8 => label(DType::I8),
                Products::Static(codes) => label(codes[0].dtype),
                Products::Blocks { format: BlockFormat::Mxfp8, .. } => "mxfp8".into(),
                Products::Blocks { format: BlockFormat::Fp8, .. } => "fp8-block".into(),
                Products::Blocks { format: BlockFormat::Hif8, .. } => "hif8".into(),
            },
            (Op::Linear(how), _) if how.form == Form::Nibbles => "int4".into(),
            (Op::Linear(_) | Op::MatmulInteger | Op::Convolve(_), Some(&Some(x))) => label(graph[x].dtype),
            _ => label(codes.unwrap_or(node.types[0].dtype)),
        };
        Self {
            op: codes
                .filter(|_| node.op.ending().is_some())
                .map_or(op.clone(), |codes| format!("{op}-{}", label(codes))),
            family: Family::of(&node.op),
            title: node.origin.title(),
            precision,
            device: "cpu",
            result: node.types[0].to_string(),
            nodes: node.origin.names().map(String::from).collect(),
            modules: node.origin.modules.iter().map(|module| module.to_string()).collect(),
            rules: node.origin.rules.iter().map(|rule| rule.to_string()).collect(),
            bytes_saved: None,
            median_ms: None,
            snr_db: None,
        }
    }
}

/// The kind of work that a kernel does, at any precision.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Family {
    Product,
    Attention,
    /// Also the other kernels that work on whole rows.
    Norm,
    Other,
}

impl Family {
    pub fn of(op: &Op) -> Self {
        match op {
            Op::Linear(_) | Op::Matmul | Op::MatmulInteger | Op::Convolve(_) => Self::Product,
            Op::Attention(_) => Self::Attention,
            Op::Normalize { .. } | Op::Norm(_) | Op::Embed(_) | Op::TwinNorm(_) | Op::Softmax => Self::Norm,
            _ => Self::Other,
        }
    }
}

/// The kernels of a graph in the order of its report, each with the graph that it is directly in.
pub fn kernel_nodes(graph: &Graph) -> Vec<(&Graph, NodeId)> {
    let with_nested =
        |node: NodeId| [(graph, node)].into_iter().chain(graph[node].op.bodies().iter().flat_map(kernel_nodes));
    graph.nodes().filter(|&node| graph[node].op.is_kernel()).flat_map(with_nested).collect()
}
