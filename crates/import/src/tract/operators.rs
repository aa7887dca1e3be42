//! The translation of each tract operator that is neither element-wise nor a product.

use super::node::{Node, Translation};
use super::view::{View, with_shape};
use super::{einsum, elementwise, queries, types};
use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use qfuse_ir::{Binary, DType, NormKind, Op, Reduction, Value};
use tract_nnef::prelude::{Tensor, TypedNode};
use tract_nnef::tract_core::ops::array::{DynSlice, Gather, Slice, TypedConcat};
use tract_nnef::tract_core::ops::nn::{LayerNorm, Reduce, RmsNorm, Softmax};
use tract_nnef::tract_core::ops::{Downsample, change_axes::AxisOp, konst::Const};

const OPERATORS: &[(&str, Translation)] = &[
    ("AddAxis", change_axes),
    // Every result is cast to the type that its node declares.
    ("Cast", |n| n.input(0)),
    ("Concat", |n| on_plain_inputs(n, Op::Concat(n.op::<TypedConcat>()?.axis))),
    ("Const", constant),
    ("Downsample", downsample),
    ("DynSlice", |n| sliced(n, n.op::<DynSlice>()?.axis, 1, |n| Ok([n.plain(1)?, n.plain(2)?]))),
    ("EinSum", einsum::einsum),
    ("Gather", |n| on_plain_inputs(n, Op::Gather(n.op::<Gather>()?.axis))),
    ("Identity", |n| n.input(0)),
    ("LayerNorm", |n| n.op::<LayerNorm>().and_then(|op| normalize(n, NormKind::Layer, op.axis, &op.eps))),
    ("MoveAxis", change_axes),
    ("MultiBroadcastTo", broadcast),
    ("Range", |n| on_plain_inputs(n, Op::Range).and_then(|range| as_declared(n, range.value))),
    ("Reduce<All>", |n| reduce(n, Reduction::Min)),
    ("Reduce<Any>", |n| reduce(n, Reduction::Max)),
    ("Reduce<Max>", |n| reduce(n, Reduction::Max)),
    ("Reduce<Mean>", |n| reduce(n, Reduction::Mean)),
    ("Reduce<MeanOfSquares>", mean_of_squares),
    ("Reduce<Min>", |n| reduce(n, Reduction::Min)),
    ("Reduce<Sum>", |n| reduce(n, Reduction::Sum)),
    ("Reshape", change_axes),
    ("RmAxis", change_axes),
    ("RmsNorm", |n| n.op::<RmsNorm>().and_then(|op| normalize(n, NormKind::Rms, op.axis, &op.eps))),
    ("Slice", slice),
    ("Softmax", softmax),
];

pub(super) fn find(node: &TypedNode) -> Option<Translation> {
    let name = node.op.name();
    // With more operands it is quantized, or a chain of products.
    let is_unknown_product = name == "EinSum" && node.inputs.len() != 2;
    let known = OPERATORS.iter().chain(elementwise::OPERATORS).find(|(own, _)| *own == name);
    known.filter(|_| !is_unknown_product && node.outputs.len() == 1).map(|&(_, translation)| translation)
}

fn constant(n: &mut Node) -> Result<View> {
    let value = types::constant(n.builder, n.op::<Const>()?.val())?;
    View::whole(n.builder, value)
}

fn on_plain_inputs(n: &mut Node, op: Op) -> Result<View> {
    let operands: Vec<Value> = (0..n.inputs.len()).map(|index| n.plain(index)).try_collect()?;
    let value = n.builder.apply(op, &operands)?;
    View::whole(n.builder, value)
}

/// Takes tract's word for the shape, which each call then checks. tract does not clamp slices, for one.
fn as_declared(n: &mut Node, x: Value) -> Result<View> {
    let is_bound = |shape: &Vec<qfuse_ir::Dim>| shape.iter().all(|size| n.binds(size));
    let value = n.declared_shape().ok().filter(is_bound).map_or(Ok(x), |shape| with_shape(n.builder, x, shape))?;
    View::whole(n.builder, value)
}

fn change_axes(n: &mut Node) -> Result<View> {
    let mut x = n.input(0)?;
    match n.op::<AxisOp>()? {
        AxisOp::Add(axis) => x.axes.insert(*axis, vec![]),
        AxisOp::Rm(axis) => drop(x.axes.remove(*axis)),
        AxisOp::Move(from, to) => {
            let moved = x.axes.remove(*from);
            x.axes.insert(*to, moved);
        }
        AxisOp::Reshape(at, from, to) => return x.reshaped(n.builder, *at..at + from.len(), &types::dims(to)?),
    }
    Ok(x)
}

fn broadcast(n: &mut Node) -> Result<View> {
    let shape = n.declared_shape()?;
    let target = n.builder.sizes(shape)?;
    n.inputs = vec![n.input(0)?, View::whole(n.builder, target)?];
    on_plain_inputs(n, Op::Expand)
}

fn sliced(n: &mut Node, axis: usize, step: i64, bounds: impl FnOnce(&mut Node) -> Result<[Value; 2]>) -> Result<View> {
    let (x, [start, end]) = (n.plain(0)?, bounds(n)?);
    let part = n.builder.apply(Op::Slice { axis, step }, &[x, start, end])?;
    as_declared(n, part)
}

fn slice(n: &mut Node) -> Result<View> {
    let Slice { axis, start, end } = n.op()?;
    let (x, range) = (n.input(0)?, types::dim(start)?..types::dim(end)?);
    if queries::are_probabilities(n.builder, x.value) && x.axes[*axis] == [n.builder.rank(x.value)?.wrapping_sub(2)] {
        return Ok(x.holding(queries::rows(n.builder, x.value, &range)?));
    }
    sliced(n, *axis, 1, |n| Ok([n.builder.sizes([range.start])?, n.builder.sizes([range.end])?]))
}

fn downsample(n: &mut Node) -> Result<View> {
    let &Downsample { axis, stride, modulo } = n.op()?;
    ensure!(stride > 0, "a negative stride is not supported");
    sliced(n, axis, stride as i64, |n| Ok([n.builder.sizes([modulo])?, n.builder.sizes([i64::MAX])?]))
}

fn reduce(n: &mut Node, reduction: Reduction) -> Result<View> {
    let mut x = n.widened(0)?;
    for axis in n.op::<Reduce>()?.axes.iter().flat_map(|&axis| x.axes[axis].clone()).collect_vec() {
        x.value = n.builder.apply(Op::Reduce { reduction, axes: axis..axis + 1 }, &[x.value])?;
    }
    Ok(x)
}

fn mean_of_squares(n: &mut Node) -> Result<View> {
    let x = n.widened(0)?;
    n.inputs = vec![x.holding(n.builder.binary(Binary::Mul, x.value, x.value)?)];
    reduce(n, Reduction::Mean)
}

fn softmax(n: &mut Node) -> Result<View> {
    let op = n.op::<Softmax>()?;
    let axis = op.axes.iter().exactly_one().ok().context("a softmax over several axes is not supported")?;
    let x = n.widened(0)?.ending_in(n.builder, *axis)?;
    Ok(x.holding(n.builder.apply(Op::Softmax, &[x.value])?))
}

fn normalize(n: &mut Node, kind: NormKind, axis: usize, epsilon: &Tensor) -> Result<View> {
    let x = n.input(0)?.ending_in(n.builder, axis)?;
    let mut operands = vec![n.builder.cast(x.value, DType::F32)?];
    for index in 1..n.inputs.len() {
        operands.push(n.plain(index)?);
    }
    let op = Op::Normalize { kind, epsilon: epsilon.cast_to_scalar::<f32>()?.into() };
    Ok(x.holding(n.builder.apply(op, &operands)?))
}
