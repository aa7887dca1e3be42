//! What a model was compiled to: its kernels, the rules that made them, and what did not fuse.

pub use crate::gpu::Transfer;
pub use crate::kernel::{Family, Kernel, kernel_nodes};
pub use crate::savings::Saving;

use crate::gpu::OnGpu;
use crate::{Machine, savings, table::table};
use bytesize::ByteSize;
use itertools::Itertools;
use qfuse_ir::{Accuracy, Graph, Miss, Model, NodeId, Origin};
use serde::Serialize;
use std::collections::{BTreeMap, HashSet};
use std::{fmt, ptr};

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
    /// The sizes of the open axes at which bytes were counted. Of several batches, those of the first.
    pub sizes: Vec<(String, usize)>,
    pub measured: Option<Measured>,
}

/// How a model did on some inputs.
#[derive(Clone, Debug, Serialize)]
pub struct Measured {
    pub machine: String,
    pub batches: usize,
    pub real_data: bool,
    pub median_ms: f64,
    /// In decibels against the unfused float model, for each output. Empty without that model.
    pub snr: Vec<(String, f64)>,
}

fn kernels(whole: &Graph, gpu: Option<&OnGpu>) -> Vec<Kernel> {
    let nodes = kernel_nodes(whole);
    let coverers = nodes.iter().flat_map(|&(graph, node)| &graph[node].origin.nodes).counts();
    let kernel = |&(graph, node): &(&Graph, NodeId)| {
        let (kernel, origin) =
            (Kernel::placed(graph, node, gpu.filter(|_| ptr::eq(graph, whole))), &graph[node].origin);
        // Every attention covers the making of the mask, which says nothing of where it is.
        let nodes = origin.nodes.iter().min_set_by_key(|node| coverers[node]).into_iter().cloned().collect();
        Kernel { title: Origin { nodes, ..origin.clone() }.title(), ..kernel }
    };
    nodes.iter().map(kernel).collect()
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
            sizes: vec![],
            measured: None,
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
        [summary].into_iter().chain(self.accuracy.as_ref().map(budget)).join("\n\n")
    }

    pub fn bytes_saved(&self) -> Option<i64> {
        self.kernels.iter().filter_map(|kernel| kernel.bytes_saved).reduce(i64::saturating_add)
    }

    /// What the bytes and times hold for.
    pub fn conditions(&self) -> Vec<String> {
        let sizes = self.sizes.iter().map(|(axis, size)| format!("{}={size}", axis.escape_debug())).join(", ");
        let bytes = self.bytes_saved().map(|saved| {
            let saved = format!("The kernels write {} less than the plain operators", show_bytes(saved));
            match self.measured.as_ref().map_or(1, |measured| measured.batches) {
                batches @ 2.. => format!("{saved}, over {batches} batches."),
                _ if sizes.is_empty() => format!("{saved}."),
                _ => format!("{saved}, at {sizes}."),
            }
        });
        let time = self.measured.as_ref().map(|Measured { machine, real_data, median_ms, snr, .. }| {
            let inputs = if *real_data { "the inputs" } else { "made-up inputs" };
            let error = match snr.iter().min_by(|a, b| a.1.total_cmp(&b.1)) {
                Some((name, db)) => format!("The worst output, '{}', has an SNR of {db:.1} dB.", name.escape_debug()),
                None => "To measure the error too, give the ONNX file as --reference.".into(),
            };
            format!("A pass through {inputs} takes {median_ms:.3} ms on {machine}. {error}")
        });
        bytes.into_iter().chain(time).collect()
    }
}

pub fn show_bytes(bytes: i64) -> String {
    format!("{}{}", if bytes < 0 { "-" } else { "" }, ByteSize(bytes.unsigned_abs()).display().si())
}

fn budget(accuracy: &Accuracy) -> String {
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
                kernel.bytes_saved.filter(|&bytes| bytes != 0).map_or(String::new(), show_bytes),
                kernel.median_ms.map_or(String::new(), |ms| format!("{ms:.3}")),
                kernel.snr_db.map_or(String::new(), |db| format!("{db:.1}")),
                match kernel.nodes.len() {
                    _ if !kernel.modules.is_empty() => format!("{}: {}", kernel.title, brief(&kernel.nodes)),
                    count @ 3.. => format!("{} ... ({count})", kernel.title),
                    _ => brief(&kernel.nodes),
                },
            ]
        };
        let header = ["#", "kernel", "precision", "result", "saved", "ms", "SNR dB alone", "ONNX nodes"];
        writeln!(f, "{}\n", table(header, &[0, 4, 5, 6], self.kernels.iter().enumerate().map(kernel)))?;
        if !self.copies.is_empty() {
            let copies = self.copies.iter().map(|copy| [copy.value.clone(), copy.ty.clone(), copy.to.into()]);
            writeln!(f, "{}\n", table(["copied in each call", "type", "to"], &[], copies))?;
        }
        if !self.rules.is_empty() {
            let fused = self.kernels.iter().enumerate().filter(|(_, kernel)| !kernel.rules.is_empty());
            let alike = fused.map(|(index, kernel)| ((&kernel.op, &kernel.rules), index)).into_group_map();
            let rows = alike.iter().sorted_by_key(|(_, indices)| indices[0]).map(|((op, rules), indices)| {
                [op.to_string(), brief(&indices.iter().map(usize::to_string).collect_vec()), rules.join(" ")]
            });
            writeln!(f, "{}\n", table(["kernel", "#", "rules"], &[], rows))?;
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
        self.conditions().iter().try_for_each(|line| writeln!(f, "{line}"))?;
        f.write_str(&self.summary())
    }
}
