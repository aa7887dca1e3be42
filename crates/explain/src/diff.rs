//! Two exports of one model, compared by structure: they share no names of nodes, and often none of axes.

use crate::{by_kind, kind};
use itertools::Itertools;
use qfuse_ir::{Dim, Graph, Miss, Type};
use qfuse_measure::{report::Report, table};
use serde::Serialize;
use std::{collections::BTreeMap, fmt};

#[derive(Debug, Serialize)]
pub struct Diff {
    pub old: Export,
    pub new: Export,
    pub ports: Vec<PortPair>,
    /// By kind, those whose time grew most first.
    pub kernels: Vec<KindPair>,
    /// Reasons that the new export has more often than the old.
    pub newly_missed: Vec<Reason>,
    pub no_longer_missed: Vec<Reason>,
    /// What the times hold for, or why there are none.
    pub note: String,
}

#[derive(Debug, Serialize)]
pub struct Export {
    pub file: String,
    /// This and the opset are known only of an ONNX file.
    pub exporter: Option<String>,
    pub opset: Option<i64>,
    pub kernels: usize,
    pub median_ms: Option<f64>,
}

/// The input or output of one name, with its types where it exists.
#[derive(Debug, Serialize)]
pub struct PortPair {
    /// `input` or `output`.
    pub role: &'static str,
    pub name: String,
    pub old: Option<String>,
    pub new: Option<String>,
    /// In more than the names of its open axes.
    pub changed: bool,
}

#[derive(Debug, Serialize)]
pub struct KindPair {
    pub op: String,
    pub precision: String,
    pub old: Total,
    pub new: Total,
}

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Total {
    pub count: usize,
    pub ms: Option<f64>,
}

/// The first miss of a kind, and how often each export has one like it.
#[derive(Debug, Serialize)]
pub struct Reason {
    #[serde(flatten)]
    pub first: Miss,
    pub old: usize,
    pub new: usize,
}

fn ports(graphs: [&Graph; 2]) -> Vec<PortPair> {
    let [old, new] = graphs.map(|graph| {
        let inputs = graph.inputs().map(|(_, port)| (("input", &port.name), &port.ty));
        inputs.chain(graph.outputs.iter().map(|(name, value)| (("output", name), &graph[*value]))).collect_vec()
    });
    let form = |ty: &Type| (ty.dtype, ty.shape.as_ref().map(|shape| shape.iter().map(Dim::fixed).collect_vec()));
    let pair = |key @ (role, name): (&'static str, &String)| {
        let [old, new] = [&old, &new].map(|ports| ports.iter().find(|(own, _)| *own == key).map(|(_, ty)| *ty));
        let changed = old.map(form) != new.map(form);
        PortPair { role, name: name.clone(), old: old.map(Type::to_string), new: new.map(Type::to_string), changed }
    };
    old.iter().chain(&new).map(|(key, _)| *key).unique().map(pair).sorted_by_key(|pair| pair.role).collect()
}

impl KindPair {
    fn slowdown(&self) -> f64 {
        self.new.ms.unwrap_or(0.0) - self.old.ms.unwrap_or(0.0)
    }
}

fn kinds(reports: [&Report; 2]) -> Vec<KindPair> {
    let mut totals = BTreeMap::<_, [Total; 2]>::new();
    for (side, report) in reports.into_iter().enumerate() {
        for kernel in &report.kernels {
            let total = &mut totals.entry((kernel.op.clone(), kernel.precision.clone())).or_default()[side];
            *total =
                Total { count: total.count + 1, ms: total.ms.into_iter().chain(kernel.median_ms).reduce(|a, b| a + b) };
        }
    }
    let pairs = totals.into_iter().map(|((op, precision), [old, new])| KindPair { op, precision, old, new });
    pairs.sorted_by(|a, b| b.slowdown().total_cmp(&a.slowdown())).collect()
}

/// The first of each kind that `misses` has more of than `others`, with the counts of both.
fn more_often<'a>(misses: &'a [Miss], others: &'a [Miss]) -> impl Iterator<Item = (Miss, usize, usize)> {
    by_kind(misses).into_iter().filter_map(|alike| {
        let elsewhere = others.iter().filter(|other| kind(other) == kind(alike[0])).count();
        (alike.len() > elsewhere).then(|| (alike[0].clone(), alike.len(), elsewhere))
    })
}

impl Diff {
    /// Each pair is of the old export and the new.
    pub fn new([old, new]: [Export; 2], graphs: [&Graph; 2], reports: [&Report; 2], note: String) -> Self {
        let [before, after] = reports.map(|report| &report.not_fused);
        Self {
            old,
            new,
            ports: ports(graphs),
            kernels: kinds(reports),
            newly_missed: more_often(after, before).map(|(first, new, old)| Reason { first, old, new }).collect(),
            no_longer_missed: more_often(before, after).map(|(first, old, new)| Reason { first, old, new }).collect(),
            note,
        }
    }
}

fn show(value: Option<impl fmt::Display>) -> String {
    value.map_or("-".into(), |value| format!("{value}"))
}

fn show_ms(ms: Option<f64>) -> String {
    ms.map_or(String::new(), |ms| format!("{ms:.3}"))
}

impl fmt::Display for Diff {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let row = |name: &str, of: fn(&Export) -> String| [name.into(), of(&self.old), of(&self.new)];
        let facts = [
            row("file", |export| export.file.clone()),
            row("exporter", |export| show(export.exporter.as_ref())),
            row("opset", |export| show(export.opset)),
            row("kernels", |export| export.kernels.to_string()),
            row("median ms", |export| show(export.median_ms.map(|ms| format!("{ms:.3}")))),
        ];
        let changed = self.ports.iter().filter(|port| port.changed).collect_vec();
        let port = |port: &&PortPair| {
            [format!("{} {}", port.role, port.name), show(port.old.as_ref()), show(port.new.as_ref())]
        };
        writeln!(f, "{}", table(["", "old", "new"], &[], facts.into_iter().chain(changed.iter().map(port))))?;
        let other = if changed.is_empty() { "" } else { " other" };
        writeln!(f, "{}{other} inputs and outputs are the same.\n", self.ports.len() - changed.len())?;

        let kind = |pair @ KindPair { op, precision, old, new }: &KindPair| {
            let change = old.ms.or(new.ms).map_or(String::new(), |_| format!("{:+.3}", pair.slowdown()));
            [
                op.clone(),
                precision.clone(),
                old.count.to_string(),
                new.count.to_string(),
                show_ms(old.ms),
                show_ms(new.ms),
                change,
            ]
        };
        let header = ["kernel", "precision", "old", "new", "old ms", "new ms", "change"];
        writeln!(f, "{}\n", table(header, &[2, 3, 4, 5, 6], self.kernels.iter().map(kind)))?;

        for (title, reasons) in [("newly missed", &self.newly_missed), ("no longer missed", &self.no_longer_missed)] {
            let reason = |Reason { first, old, new }: &Reason| {
                [first.rule.clone(), old.to_string(), new.to_string(), first.reason.clone()]
            };
            if !reasons.is_empty() {
                writeln!(f, "{}\n", table([title, "old", "new", "because"], &[1, 2], reasons.iter().map(reason)))?;
            }
        }
        if self.newly_missed.is_empty() {
            writeln!(f, "No fusion is newly missed.")?;
        }
        f.write_str(&self.note.replace(char::is_control, "\u{fffd}"))
    }
}
