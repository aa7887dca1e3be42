//! The parts of a graph that can be quantized or left in float, each by itself.

use crate::attention::{float_attention, has_float_attention};
use qfuse_ir::fused::Form;
use qfuse_ir::{DType, Graph, NodeId, Op, Tensor, Value};

/// A narrower layer, such as a classifier's head, takes no time and decides the answer directly.
const FEWEST_COLUMNS: usize = 16;
/// The longest sum of products of unsigned and signed codes that always fits 32 bits.
const DEEPEST: usize = i32::MAX as usize / (255 * 128);
/// A table is quantized if it is at least this share of the model. Position tables are not worth their error.
const SMALLEST_TABLE_SHARE: f64 = 0.05;

/// A linear layer or a convolution with float weights.
#[derive(Clone, Copy)]
pub(crate) struct Layer<'a> {
    pub input: Value,
    pub weights: &'a Tensor,
    pub form: Form,
}

impl<'a> Layer<'a> {
    pub fn at(graph: &'a Graph, node: NodeId) -> Option<Self> {
        let (Op::Linear(how), operands) = (&graph[node].op, graph.operands(node)) else { return None };
        let weights = graph.constant(operands[1]?).filter(|weights| weights.dtype() == DType::F32)?;
        let is_worth_it = (1..=DEEPEST).contains(&weights.shape()[0]) && weights.shape()[1] >= FEWEST_COLUMNS;
        is_worth_it.then_some(Self { input: operands[0]?, weights, form: how.form })
    }

    /// The channels that one of its sums reads from a token or pixel.
    pub fn channels(self) -> usize {
        self.weights.shape()[0] / if let Form::Convolution(how) = self.form { how.window.taps() } else { 1 }
    }
}

/// Whether some of a graph's recognised layers multiply integers.
pub fn is_quantized(graph: &Graph) -> bool {
    let layers = graph.nodes().filter(|&node| matches!(graph[node].op, Op::Linear(_)));
    layers.filter_map(|node| graph.operands(node)[0]).any(|x| graph[x].dtype != DType::F32)
}

pub(crate) fn smallest_table(graph: &Graph) -> usize {
    let constants = graph.nodes().filter_map(|node| graph.constant(graph.results(node)[0]));
    (constants.map(Tensor::count).sum::<usize>() as f64 * SMALLEST_TABLE_SHARE) as usize
}

/// The large float tables that a node looks rows up in, each with its position among the operands.
pub(crate) fn tables(graph: &Graph, node: NodeId, smallest: usize) -> Vec<(usize, &Tensor)> {
    let (operands, count) = (
        graph.operands(node),
        if let Op::Embed(_) = graph[node].op { 3 } else { usize::from(graph[node].op == Op::Lookup) },
    );
    let table = |position: usize| Some((position, graph.constant(operands[position + 1].and(operands[position])?)?));
    (0..count)
        .filter_map(|term| table(4 * term))
        .filter(|(_, table)| table.dtype() == DType::F32 && table.count() > smallest)
        .collect()
}

/// Layers, lookups, attentions if they are wanted, and nodes with any of these inside.
pub(crate) fn units(graph: &Graph, attentions: bool) -> Vec<NodeId> {
    let smallest = smallest_table(graph);
    let is_unit = |&node: &NodeId| {
        let op = &graph[node].op;
        Layer::at(graph, node).is_some()
            || !tables(graph, node, smallest).is_empty()
            || attentions && (float_attention(op).is_some() || op.bodies().iter().any(has_float_attention))
            || op.bodies().iter().any(|body| !units(body, false).is_empty())
    };
    graph.nodes().filter(is_unit).collect()
}

/// What going back to float costs, in multiply-adds on a call whose open sizes `symbols` gives.
pub(crate) fn work(graph: &Graph, node: NodeId, symbols: &impl Fn(&str) -> Option<i64>) -> f64 {
    let sizes = |value: Value| {
        graph[value].shape.iter().flatten().map(|size| size.evaluate(symbols).unwrap_or(1) as f64).collect::<Vec<_>>()
    };
    let result = sizes(graph.results(node)[0]);
    let each = match (&graph[node].op, Layer::at(graph, node)) {
        (_, Some(layer)) => layer.weights.shape()[0] as f64,
        (Op::Attention(_), _) => 2.0 * result.iter().nth_back(1).unwrap_or(&1.0),
        // A table costs memory, not time. It is ranked as a square layer of its width.
        _ => *result.last().unwrap_or(&1.0),
    };
    (result.iter().product::<f64>() * each).max(1.0)
}
