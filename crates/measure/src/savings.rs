//! The work that a compiled graph leaves out, for the report.

use itertools::Itertools;
use qfuse_ir::{DEAD_ROWS, Graph, NodeId, Op, Padding, padding::Packing};
use serde::Serialize;

#[derive(Clone, Debug, Default, Serialize)]
pub struct Saving {
    pub kernels: usize,
    /// Of the multiply-adds that one token takes in all linear layers, the share saved for each token left out.
    pub share: f64,
    /// When it applies, or why it does not.
    pub note: String,
}

fn is_narrowed(graph: &Graph, node: NodeId) -> bool {
    graph[node].origin.rules.contains(DEAD_ROWS)
}

fn saving(graph: &Graph, applies: impl Fn(NodeId) -> bool, note: String) -> Saving {
    let weights = |node: NodeId| {
        let has_tokens = matches!(graph[node].op, Op::Linear(_)) && graph.token_axes(node).is_some();
        let shape = has_tokens.then(|| graph[graph.operands(node)[1]?].fixed_shape()).flatten();
        shape.map_or(0, |shape| shape.iter().product::<usize>())
    };
    let nodes = graph.nodes().filter(|&node| graph[node].op.is_kernel() && applies(node)).collect_vec();
    let (saved, all) = (nodes.iter().copied().map(weights).sum::<usize>(), graph.nodes().map(weights).sum::<usize>());
    Saving { kernels: nodes.len(), share: saved as f64 / all.max(1) as f64, note }
}

pub(crate) fn dead_rows(graph: &Graph) -> Saving {
    let computes = |node: NodeId| is_narrowed(graph, node) && !graph[node].origin.nodes.is_empty();
    let note = match graph.nodes().any(computes) {
        true => "for every token that the model does not pick at its end",
        false => "no gather or slice of a few tokens was moved",
    };
    saving(graph, computes, note.into())
}

pub(crate) fn padding(graph: &Graph) -> Saving {
    let packing = if graph.padding == Padding::Keep { Err("it is switched off".into()) } else { Packing::of(graph) };
    let packing = match packing {
        Ok(packing) => packing,
        Err(note) => return Saving { note, ..Saving::default() },
    };
    let rows = graph.outputs.iter().filter(|(_, output)| packing.axis(*output).is_some());
    let rows = rows.map(|(name, _)| format!("'{name}'")).join(" or ");
    let note = match graph.padding {
        _ if rows.is_empty() => "for every padding token".into(),
        Padding::Skip => format!("for every padding token, whose row of {rows} is zero"),
        _ => format!("only with --skip-padding, or in calls that do not ask for {rows}"),
    };
    saving(graph, |node| packing.axis(graph.results(node)[0]).is_some(), note)
}
