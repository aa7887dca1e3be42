//! Pairs each kernel with the plain operators that it replaced.

use anyhow::Result;
use itertools::Itertools;
use qfuse_ir::{Builder, Engine, Graph, NodeId, Op, Port, Shape, Type};
use qfuse_measure::report::{Family, Kernel, kernel_nodes};
use std::collections::{HashMap, HashSet};
use std::ptr;

/// No rule of an expansion looks into a larger constant.
const MOST_ELEMENTS_READ: usize = 64;

/// One graph, or one body of an `If` or a `Loop`, before and after fusion.
pub(crate) struct Pairing<'a> {
    pub before: &'a Graph,
    pub after: &'a Graph,
    /// For a body, the report's number of the kernel that holds it.
    pub inside: Option<usize>,
    /// In an order in which both graphs could run.
    pub rows: Vec<Row>,
}

pub(crate) struct Row {
    pub kernel: NodeId,
    /// The kernel's place in the report.
    pub number: usize,
    pub replaced: Vec<NodeId>,
}

/// Stands in for the ONNX graph where there is only a `.qf`: each kernel as its definition in plain operators.
/// It cannot run, since the weights are left out so that nothing is computed from them.
pub fn definitions(graph: &Graph, engine: &dyn Engine) -> Result<Graph> {
    Builder::new(engine).rebuild(graph, |builder, node, operands| match &graph[node].op {
        Op::Constant(tensor) if tensor.count() > MOST_ELEMENTS_READ => {
            builder.add(Op::Input(Port { name: String::new(), ty: Type::of(tensor) }), &[])
        }
        op => builder.expand(op.map_graphs(|body| body.unfused(engine))?, operands),
    })
}

/// The whole graph comes first.
pub(crate) fn pairings<'a>(before: &'a Graph, after: &'a Graph) -> Vec<Pairing<'a>> {
    let numbered = kernel_nodes(after).into_iter().enumerate();
    let numbers: HashMap<_, _> =
        numbered.map(|(number, (graph, node))| ((ptr::from_ref(graph), node), number)).collect();
    let (mut waiting, mut pairings) = (vec![(before, after, None)], vec![]);
    while let Some((before, after, inside)) = waiting.pop() {
        let kernels = in_reading_order(after);
        let row = |(&kernel, replaced)| Row { kernel, number: numbers[&(ptr::from_ref(after), kernel)], replaced };
        let rows = kernels.iter().zip(replaced(before, after, &kernels)).map(row).collect_vec();
        for Row { kernel, number, replaced } in rows.iter().rev() {
            let old = replaced.iter().flat_map(|&node| before[node].op.bodies());
            let bodies = old.zip(after[*kernel].op.bodies()).map(|(old, new)| (old, new, Some(*number)));
            waiting.extend(bodies.collect_vec().into_iter().rev());
        }
        pairings.push(Pairing { before, after, inside, rows });
    }
    pairings
}

/// The node that computes a value, behind any free views.
pub(crate) fn producer(graph: &Graph, mut node: NodeId) -> NodeId {
    while let (Op::Reshape, Some(Some(operand))) = (&graph[node].op, graph.operands(node).first()) {
        node = operand.node;
    }
    node
}

pub(crate) fn sources(graph: &Graph, node: NodeId) -> impl Iterator<Item = NodeId> {
    graph.operands(node).into_iter().flatten().map(|value| producer(graph, value.node)).unique()
}

pub(crate) fn is_weights(op: &Op) -> bool {
    matches!(op, Op::Constant(_)) || matches!(op, Op::Input(port) if port.name.is_empty())
}

/// What a kernel has in common with its like in other layers, whose precision may differ.
pub(crate) fn signature(graph: &Graph, kernel: NodeId) -> (String, Option<&Shape>) {
    (Kernel::kind(graph, kernel), graph[kernel].types[0].shape.as_ref())
}

/// The kernels, with what layers share, such as a mask, moved in front, so that the first layer looks like the others.
fn in_reading_order(graph: &Graph) -> Vec<NodeId> {
    let kernels = graph.nodes().filter(|&node| graph[node].op.is_kernel()).collect_vec();
    let reads =
        kernels.iter().flat_map(|&kernel| sources(graph, kernel).map(move |source| (source, signature(graph, kernel))));
    let shared: HashSet<NodeId> = reads.duplicates().map(|(source, _)| source).collect();
    // For each node, the first shared value that needs it.
    let mut due = vec![usize::MAX; graph.nodes().len()];
    for node in graph.nodes().rev() {
        if graph[node].op.is_kernel() && shared.contains(&node) {
            due[node.index()] = node.index();
        }
        for operand in graph.operands(node).into_iter().flatten() {
            due[operand.node.index()] = due[operand.node.index()].min(due[node.index()]);
        }
    }
    kernels.into_iter().sorted_by_key(|kernel| due[kernel.index()]).collect()
}

/// Gives each plain operator to a kernel that covers its ONNX nodes, and never to one after those of its readers.
/// One that a rule moved or removed goes with its first reader.
fn replaced(before: &Graph, after: &Graph, kernels: &[NodeId]) -> Vec<Vec<NodeId>> {
    let Some(last) = kernels.len().checked_sub(1) else { return vec![] };
    let covered = |(row, &kernel): (usize, &NodeId)| after[kernel].origin.nodes.iter().map(move |(at, _)| (*at, row));
    let coverers = kernels.iter().enumerate().flat_map(covered).into_group_map();
    // For each node, how many of its ONNX nodes each row covers.
    let overlap =
        |node: NodeId| before[node].origin.nodes.iter().filter_map(|(at, _)| coverers.get(at)).flatten().counts();
    let overlaps = before.nodes().map(overlap).collect_vec();
    let mut is_folded = vec![];
    for node in before.nodes() {
        let all_folded = sources(before, node).map(|source| is_folded[source.index()]).reduce(|a, b| a && b);
        is_folded.push(all_folded.unwrap_or(is_weights(&before[node].op)));
    }

    let (mut latest, mut replaced) = (vec![last; overlaps.len()], vec![vec![]; kernels.len()]);
    for node in before.nodes().rev() {
        let (op, mut row) = (&before[node].op, latest[node.index()]);
        let earliest = sources(before, node).filter_map(|source| overlaps[source.index()].keys().min()).max();
        let possible = earliest.map_or(0, |row| **row)..=row;
        let fit = |&(&&row, &count): &(&&usize, &usize)| {
            let own = &after[kernels[row]].op;
            (count, own.name() == op.name(), Family::of(own) != Family::Other, row)
        };
        let best = overlaps[node.index()].iter().filter(|(row, _)| possible.contains(*row)).max_by_key(fit);
        if op.is_kernel() && !is_folded[node.index()] {
            row = best.map_or(row, |(row, _)| **row);
            replaced[row].push(node);
        }
        for operand in before.operands(node).into_iter().flatten() {
            latest[operand.node.index()] = latest[operand.node.index()].min(row);
        }
    }
    replaced.iter_mut().for_each(|nodes| nodes.reverse());
    replaced
}
