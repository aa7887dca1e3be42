//! What a model was compiled to: its kernels, the rules that made them, and what did not fuse.

pub use crate::savings::Saving;
use crate::{Machine, savings, table::table};
use itertools::Itertools;
use qfuse_cuda::{Cuda, Placement};
use qfuse_ir::fused::Form;
use qfuse_ir::{Accuracy, BlockFormat, DType, Graph, Miss, Model, NodeId, NormKind, Op, Port, Products, Value};
use serde::Serialize;
use std::collections::{BTreeMap, HashSet};
use std::fmt;

#[derive(Clone, Debug, Serialize)]
pub struct Report {
    pub source_hash: String,
    /// In the order of execution. Those inside an `If` or a `Loop` follow it.
    pub kernels: Vec<Kernel>,
    /// For each rule that fired, the number of kernels that it helped to make.
    pub rules: BTreeMap<String, usize>,
    pub not_fused: Vec<Miss>,
    pub accuracy: Option<Accuracy>,
    /// The kernels that run only on the tokens that a final gather or slice takes.
    pub dead_rows: Saving,
    /// The kernels that leave out padding tokens.
    pub padding: Saving,
    /// What each call moves between the host and a GPU, in order.
    pub copies: Vec<Transfer>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Transfer {
    /// An input, an output, or the node that makes it.
    pub value: String,
    #[serde(rename = "type")]
    pub ty: String,
    pub to: &'static str,
}

#[derive(Clone, Debug, Serialize)]
pub struct Kernel {
    pub op: String,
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
}

impl Kernel {
    pub(crate) fn placed(graph: &Graph, id: NodeId, gpu: Option<&OnGpu>) -> Self {
        let kernel = Self::new(graph, id);
        let Some(OnGpu { cuda, .. }) = gpu.filter(|gpu| gpu.placement.is_on_gpu(id)) else { return kernel };
        let precision = cuda.precision(graph, id).map_or(kernel.precision, |dtype| dtype.to_string());
        Self { device: "cuda", precision, ..kernel }
    }

    pub fn new(graph: &Graph, id: NodeId) -> Self {
        let (node, operands) = (&graph[id], graph.operands(id));
        let has = |operand: usize| operands[operand].is_some();
        let norm = |kind: NormKind, prefix: &str| match kind {
            NormKind::Layer | NormKind::Rms => format!("{prefix}norm"),
            NormKind::Identity => if prefix.is_empty() { "tokens" } else { "add" }.into(),
            NormKind::SiluMul => "silu-mul".into(),
            NormKind::Softmax => "softmax".into(),
        };
        let op = match &node.op {
            Op::Attention(how) if how.products != Products::Float => "qop-attention".into(),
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
            precision,
            device: "cpu",
            result: node.types[0].to_string(),
            nodes: node.origin.names().map(String::from).collect(),
            modules: node.origin.modules.iter().map(|module| module.to_string()).collect(),
            rules: node.origin.rules.iter().map(|rule| rule.to_string()).collect(),
        }
    }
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

    fn copies(&self, graph: &Graph) -> Vec<Transfer> {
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

fn kernels(graph: &Graph, gpu: Option<&OnGpu>) -> Vec<Kernel> {
    let with_nested = |node: NodeId| {
        let nested = graph[node].op.bodies().iter().flat_map(|body| kernels(body, None));
        std::iter::once(Kernel::placed(graph, node, gpu)).chain(nested)
    };
    graph.nodes().filter(|&node| graph[node].op.is_kernel()).flat_map(with_nested).collect()
}

impl Report {
    /// For the CPU.
    pub fn new(model: &Model) -> Self {
        Self::for_target(model, Machine::default())
    }

    /// For the target of a machine, or of some options. It needs no GPU.
    pub fn for_target(model: &Model, machine: impl Into<Machine>) -> Self {
        let machine = machine.into();
        let gpu = OnGpu::new(&model.graph, machine);
        let (kernels, copies) =
            (kernels(&model.graph, gpu.as_ref()), gpu.map_or(vec![], |gpu| gpu.copies(&model.graph)));
        let rules = kernels.iter().flat_map(|kernel| kernel.rules.clone()).counts().into_iter().collect();
        let accuracy = model.accuracy.clone().map(|accuracy| Accuracy { calibration: Default::default(), ..accuracy });
        Self {
            source_hash: model.source_hash.clone(),
            kernels,
            rules,
            not_fused: model.misses.clone(),
            accuracy,
            dead_rows: savings::dead_rows(&model.graph),
            padding: savings::padding(&model.graph),
            copies,
        }
    }

    pub fn summary(&self) -> String {
        let nodes: HashSet<_> = self.kernels.iter().flat_map(|kernel| &kernel.nodes).collect();
        let quantized = self
            .kernels
            .iter()
            .filter(|kernel| ["int", "fp8", "hif8"].iter().any(|part| kernel.precision.contains(part)))
            .count();
        let (kernels, missed) = (self.kernels.len(), self.not_fused.len());
        let summary = format!(
            "{kernels} kernels ({quantized} quantized) cover {} ONNX nodes; fusions missed: {missed}",
            nodes.len()
        );
        [summary].into_iter().chain(self.accuracy.as_ref().map(measured)).join("\n\n")
    }
}

fn measured(accuracy: &Accuracy) -> String {
    let Accuracy { min_snr, real_data, snr, widened, .. } = accuracy;
    let mut lines = vec![];
    if !snr.is_empty() {
        lines.push(table(["output", "SNR dB"], &[1], snr.iter().map(|(name, db)| [name.clone(), format!("{db:.1}")])));
    }
    if !widened.is_empty() {
        lines.push(format!(
            "To reach {min_snr} dB, these went back to a wider type: {}.",
            brief(widened).escape_debug()
        ));
    }
    lines.push(match (snr.is_empty(), real_data) {
        (true, _) => "The error was NOT MEASURED: no float output could be compared. Check with `qfuse verify`.",
        (false, true) => "The error was measured on calibration data.",
        (false, false) => "The error was measured on made-up inputs, not on real data. Give --calibration, or check with `qfuse verify`.",
    }.into());
    lines.join("\n")
}

fn brief(nodes: &[String]) -> String {
    match nodes {
        [first, _, .., last] => format!("{first} ... {last} ({})", nodes.len()),
        _ => nodes.join(", "),
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kernel = |(index, kernel): (usize, &Kernel)| {
            [
                index.to_string(),
                if kernel.device == "cpu" && !self.copies.is_empty() {
                    format!("{} (on the CPU)", kernel.op)
                } else {
                    kernel.op.clone()
                },
                kernel.precision.clone(),
                kernel.result.clone(),
                kernel.modules.first().map_or(String::new(), |module| format!("{module}: ")) + &brief(&kernel.nodes),
            ]
        };
        writeln!(
            f,
            "{}\n",
            table(
                ["#", "kernel", "precision", "result", "ONNX nodes"],
                &[0],
                self.kernels.iter().enumerate().map(kernel)
            )
        )?;
        if !self.copies.is_empty() {
            let copies = self.copies.iter().map(|copy| [copy.value.clone(), copy.ty.clone(), copy.to.into()]);
            writeln!(f, "{}\n", table(["copied in each call", "type", "to"], &[], copies))?;
        }
        if !self.rules.is_empty() {
            let rules = self.rules.iter().map(|(rule, kernels)| [rule.clone(), kernels.to_string()]);
            writeln!(f, "{}\n", table(["rule", "kernels"], &[1], rules))?;
        }
        if !self.not_fused.is_empty() {
            let misses = self.not_fused.iter().map(|miss| [miss.rule.clone(), brief(&miss.nodes), miss.reason.clone()]);
            writeln!(f, "{}\n", table(["not fused", "ONNX nodes", "because"], &[], misses))?;
        }
        let savings = [("padding", &self.padding), ("dead rows", &self.dead_rows)].map(|(name, saving)| {
            let share = format!("{:.1}%", 100.0 * saving.share);
            [name.into(), saving.kernels.to_string(), share, saving.note.clone()]
        });
        writeln!(f, "{}\n", table(["left out", "kernels", "of a token's multiply-adds", ""], &[1, 2], savings))?;
        f.write_str(&self.summary())
    }
}
