//! Bounds on an activation that hold for every input. They give FP8 codes a scale that no kernel has to search for.
//!
//! A normalised row is no longer than the root of its width. That bounds each column of a layer that reads it, and the
//! averages that an attention takes of those columns. The norm itself has whole rows at hand, and needs no bound.

use crate::units::Layer;
use crate::weights::{largest, rows};
use itertools::{Itertools, izip};
use qfuse_ir::fused::{Form, Linear};
use qfuse_ir::{Graph, Minifloat, NormKind, Op, Tensor, Unary, Value};

/// How far the bound may be above an ordinary element. e4m3 keeps its full precision over 28,000 to 1, and the rest of
/// that is left for elements below the ordinary.
const LOOSEST: f32 = 1024.0;

/// For each column of an activation, what it cannot exceed, and its size where the normalised row is white noise.
struct Reach {
    bounds: Vec<f32>,
    ordinary: Vec<f32>,
}

/// A power of two under which no element of `x` overflows e4m3, if there is one that leaves enough precision.
pub(crate) fn fixed_scale(graph: &Graph, x: Value) -> Option<f32> {
    let Reach { bounds, ordinary } = reach(graph, x)?;
    let (bound, median) = (largest(&bounds), ordinary.into_iter().sorted_by(f32::total_cmp).nth(bounds.len() / 2)?);
    // Clearing the mantissa rounds down, in the same way on every platform.
    let scale = 2.0 * f32::from_bits((bound / Minifloat::E4M3FN.largest).to_bits() & f32::INFINITY.to_bits());
    (bound <= LOOSEST * median && scale.is_normal() && scale.recip().is_normal()).then_some(scale)
}

/// The value whose rows `x` is a choice of.
fn source(graph: &Graph, x: Value) -> Option<Value> {
    let from = graph.operands(x.node).first().copied().flatten();
    let keeps_rows = match (&graph[x.node].op, from.and_then(|from| graph[from].shape.as_deref())) {
        (Op::Gather(axis) | Op::Slice { axis, .. }, Some(shape)) => axis + 1 < shape.len(),
        (Op::Reshape, Some([.., width])) => graph[x].shape.as_ref()?.last()?.same(width),
        _ => false,
    };
    if keeps_rows { source(graph, from?) } else { Some(x) }
}

/// A constant with an entry for each column.
fn per_column(graph: &Graph, operand: Option<Value>, absent: f32, width: usize) -> Option<Vec<f32>> {
    operand.map_or(Some(vec![absent; width]), |value| graph.constant(value).and_then(Tensor::values).map(Vec::from))
}

/// The weight and the shift of the norm that gives `x`.
fn norm_of(graph: &Graph, x: Value) -> Option<[Vec<f32>; 2]> {
    let x = source(graph, x).filter(|x| x.result == 0)?;
    let (kind, epsilon, first) = match &graph[x.node].op {
        Op::Normalize { kind, epsilon } => (*kind, epsilon, 1),
        Op::Norm(how) => (how.kind, &how.epsilon, 3),
        Op::Embed(how) => (how.kind, &how.epsilon, 12),
        _ => return None,
    };
    let (operands, width) = (graph.operands(x.node), graph[x].shape.as_ref()?.last()?.size()?);
    let affine = [per_column(graph, operands[first], 1.0, width)?, per_column(graph, operands[first + 1], 0.0, width)?];
    (matches!(kind, NormKind::Layer | NormKind::Rms) && epsilon.0 >= 0.0).then_some(affine)
}

fn of_layer(graph: &Graph, x: Value, how: &Linear) -> Option<Reach> {
    let (layer, operands) = (Layer::at(graph, x.node)?, graph.operands(x.node));
    let never_grows = |op| matches!(op, Unary::Relu | Unary::Gelu | Unary::GeluTanh | Unary::Silu);
    let is_plain = [how.activation, how.last_activation].into_iter().flatten().all(never_grows);
    (is_plain && layer.form == Form::Matrix && operands[3].is_none()).then_some(())?;
    let ([weight, shift], columns) = (norm_of(graph, layer.input)?, layer.weights.shape()[1]);
    let (mut squares, mut centres) = (vec![0f32; columns], per_column(graph, operands[2], 0.0, columns)?);
    for (row, weight, shift) in izip!(rows(layer.weights), &weight, shift) {
        for (entry, square, centre) in izip!(row, &mut squares, &mut centres) {
            (*square, *centre) = (*square + (weight * entry).powi(2), *centre + shift * entry);
        }
    }
    let within = |radius: f32| {
        izip!(&squares, &centres).map(|(square, centre)| radius * square.sqrt() + centre.abs()).collect_vec()
    };
    Some(Reach { bounds: within((weight.len() as f32).sqrt()), ordinary: within(1.0) })
}

fn reach(graph: &Graph, x: Value) -> Option<Reach> {
    let x = source(graph, x)?;
    match &graph[x.node].op {
        Op::Linear(how) => of_layer(graph, x, how),
        Op::Attention(how) => {
            let values = source(graph, graph.operands(x.node)[2]?)?;
            let (Op::Linear(layer), Some(heads)) = (&graph[values.node].op, how.views[2].heads) else { return None };
            let (all, own) = (of_layer(graph, values, layer)?, heads.first_column..);
            let cut = |all: Vec<f32>| all[own.clone()][..heads.count * heads.width].to_vec();
            Some(Reach { bounds: cut(all.bounds), ordinary: cut(all.ordinary) })
        }
        _ => None,
    }
}
