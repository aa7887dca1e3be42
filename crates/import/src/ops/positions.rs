//! Sizes, positions and slices, from which masks and indices are built. All keep symbolic sizes.

use anyhow::Result;
use qfuse_ir::{Builder, DType, Dim, Op, Value};

/// The size of one axis, as a vector of one element.
pub(super) fn size(builder: &mut Builder, x: Value, axis: usize) -> Result<Value> {
    builder.size_of(x, axis..axis + 1)
}

pub(super) fn sizes(builder: &mut Builder, x: Value) -> Result<Vec<Value>> {
    (0..builder.rank(x)?).map(|axis| size(builder, x, axis)).collect()
}

pub(super) fn is_zero(builder: &Builder, x: Value) -> bool {
    builder[x].elements.as_deref() == Some(&[Dim::Fixed(0)])
}

/// The numbers below `count`.
pub(super) fn count_to(builder: &mut Builder, count: Value) -> Result<Value> {
    let operands = [builder.scalar(DType::I64, 0.0)?, count, builder.scalar(DType::I64, 1.0)?];
    builder.apply(Op::Range, &operands)
}

/// The indices of one of `x`'s axes.
pub(super) fn positions(builder: &mut Builder, x: Value, axis: usize) -> Result<Value> {
    let count = size(builder, x, axis)?;
    count_to(builder, count)
}

/// A vector that broadcasts along the axis which has `following` others after it.
pub(super) fn upright(builder: &mut Builder, vector: Value, following: usize) -> Result<Value> {
    builder.regroup(vector, std::iter::once(0..1).chain(std::iter::repeat_n(0..0, following)))
}

/// The positions along an axis of `x`, shaped to broadcast against it.
pub(super) fn along(builder: &mut Builder, x: Value, axis: usize) -> Result<Value> {
    let (positions, rank) = (positions(builder, x, axis)?, builder.rank(x)?);
    upright(builder, positions, rank - 1 - axis)
}

/// Inserts an axis of size 1.
pub(super) fn with_axis(builder: &mut Builder, x: Value, axis: usize) -> Result<Value> {
    let mut runs: Vec<_> = (0..builder.rank(x)?).map(|axis| axis..axis + 1).collect();
    runs.insert(axis, 0..0);
    builder.regroup(x, runs)
}

pub(super) fn cut(builder: &mut Builder, x: Value, axis: usize, [start, end]: [i64; 2]) -> Result<Value> {
    let operands = [x, builder.sizes([start])?, builder.sizes([end])?];
    builder.apply(Op::Slice { axis, step: 1 }, &operands)
}

/// `fill` in the shape of `x`, but with `length` along `axis`.
pub(super) fn slab(builder: &mut Builder, fill: Value, x: Value, axis: usize, length: Value) -> Result<Value> {
    let mut parts = sizes(builder, x)?;
    parts[axis] = length;
    let shape = builder.apply(Op::Concat(0), &parts)?;
    builder.apply(Op::Expand, &[fill, shape])
}

pub(super) fn shaped_like(builder: &mut Builder, x: Value, model: Value) -> Result<Value> {
    let shape = builder.apply(Op::Shape, &[model])?;
    builder.apply(Op::Reshape, &[x, shape])
}
