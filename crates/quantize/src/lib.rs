//! Quantizes a float graph to int8. This is the only stage that gives up precision.
//!
//! Linear layers get symmetric weights with a scale for each column, and unsigned activations with a scale and a zero
//! point for each token. Large tables get a scale for each row, and attentions integer products.

mod attention;
mod observe;
mod scales;
mod smoothing;
mod weights;

pub use attention::{Scheme, attention, has_float_attention};
pub use observe::Batch;
pub use scales::Scales;
pub use smoothing::Statistics;

use anyhow::Result;
use qfuse_ir::fused::Form;
use qfuse_ir::{Builder, DType, Engine, Graph, NodeId, Op, Tensor, Value, Values};
use std::collections::HashMap;

/// A narrower layer, such as a classifier's head, takes no time and decides the answer directly.
const FEWEST_COLUMNS: usize = 16;
/// The longest sum of products of unsigned and signed codes that always fits 32 bits.
const DEEPEST: usize = i32::MAX as usize / (255 * 127);
/// A table is quantized if it is at least this share of the model. Position tables are not worth their error.
const SMALLEST_TABLE_SHARE: f64 = 0.05;

/// The input and weights of a layer that should be quantized.
fn float_layer(graph: &Graph, node: NodeId) -> Option<(Value, &Tensor)> {
    let operands = matches!(graph[node].op, Op::Linear(_)).then(|| graph.operands(node))?;
    let weights = graph.constant(operands[1]?).filter(|weights| weights.dtype() == DType::F32)?;
    ((1..=DEEPEST).contains(&weights.shape()[0]) && weights.shape()[1] >= FEWEST_COLUMNS)
        .then_some((operands[0]?, weights))
}

/// Whether some of a graph's recognised layers multiply integers.
pub fn is_quantized(graph: &Graph) -> bool {
    let layers = graph.nodes().filter(|&node| matches!(graph[node].op, Op::Linear(_)));
    layers.filter_map(|node| graph.operands(node)[0]).any(|x| graph[x].dtype != DType::F32)
}

fn is_convolution(op: &Op) -> bool {
    matches!(op, Op::Linear(how) if matches!(how.form, Form::Convolution(_)))
}

/// A window sums over several pixels, so a whole image is one token.
fn per_image(builder: &mut Builder, image: Value) -> Result<Values> {
    let (rank, shape) = (builder.rank(image)?, builder.apply(Op::Shape, &[image])?);
    let runs = std::iter::once(0..1).chain(std::iter::repeat_n(0..0, rank - 2)).chain(std::iter::once(1..rank));
    let flat = builder.regroup(image, runs)?;
    let mut coded = builder.add(Op::QuantizeTokens, &[Some(flat)])?;
    coded[0] = builder.apply(Op::Reshape, &[coded[0], shape])?;
    Ok(coded)
}

struct Quantizer<'a> {
    graph: &'a Graph,
    /// By the activation that it multiplies. All layers that read one activation share its codes.
    smoothing: HashMap<Value, Tensor>,
    smallest_table: usize,
    /// Codes and scales, by float tensor, whether it is a table, and smoothing. Shared weights stay shared.
    done: HashMap<(Tensor, bool, Option<Tensor>), [Tensor; 2]>,
}

/// Quantizes the recognised linear layers and tables. With statistics, activations are smoothed.
pub fn layers(graph: &Graph, statistics: Option<&Statistics>, engine: &dyn Engine) -> Result<Graph> {
    let constants = graph.nodes().filter_map(|node| graph.constant(graph.results(node)[0]));
    let smallest_table = (constants.map(Tensor::count).sum::<usize>() as f64 * SMALLEST_TABLE_SHARE) as usize;
    let smoothing = statistics.map(|statistics| statistics.smoothing(graph)).unwrap_or_default();
    let mut quantizer = Quantizer { graph, smoothing, smallest_table, done: HashMap::new() };
    Builder::new(engine).rebuild(graph, |builder, node, operands| {
        let op = graph[node].op.map_graphs(|body| layers(body, None, engine))?;
        quantizer.node(builder, node, op, operands.to_vec())
    })
}

impl Quantizer<'_> {
    fn node(
        &mut self,
        builder: &mut Builder,
        node: NodeId,
        op: Op,
        mut operands: Vec<Option<Value>>,
    ) -> Result<Values> {
        if let Some((x, weights)) = float_layer(self.graph, node) {
            let smoothing = self.smoothing.get(&x).cloned().filter(|_| !is_convolution(&op));
            let [codes, scales] = self.codes(builder, weights, false, smoothing.clone())?;
            let origin = std::mem::take(&mut builder.origin);
            let smoothing = smoothing.map(|smoothing| builder.tensor(smoothing)).transpose()?;
            let tokens = match (is_convolution(&op), operands[0]) {
                (true, Some(image)) => per_image(builder, image)?,
                _ => builder.add(Op::QuantizeTokens, &[operands[0], smoothing])?,
            };
            builder.origin = origin;
            for (position, value) in [(0, tokens[0]), (1, codes), (4, tokens[1]), (5, tokens[2]), (6, scales)] {
                operands[position] = Some(value);
            }
        }
        let lookups = match op {
            Op::Lookup => 1,
            Op::Embed(_) => 3,
            _ => 0,
        };
        for lookup in operands.chunks_mut(4).take(lookups).filter(|lookup| lookup[1].is_some()) {
            let table = lookup[0].and_then(|table| builder.constant(table)).cloned();
            if let Some(table) =
                table.filter(|table| table.dtype() == DType::F32 && table.count() > self.smallest_table)
            {
                [lookup[0], lookup[2]] = self.codes(builder, &table, true, None)?.map(Some);
            }
        }
        builder.add(op, &operands)
    }

    fn codes(
        &mut self,
        builder: &mut Builder,
        floats: &Tensor,
        is_table: bool,
        smoothing: Option<Tensor>,
    ) -> Result<[Value; 2]> {
        let key = (floats.clone(), is_table, smoothing);
        if !self.done.contains_key(&key) {
            let coded = if is_table { weights::by_row(floats) } else { weights::by_column(floats, key.2.as_ref()) };
            self.done.insert(key.clone(), coded?);
        }
        let [codes, scales] = self.done[&key].clone();
        Ok([builder.tensor(codes)?, builder.tensor(scales)?])
    }
}
