//! Softmax and the normalisations.

use super::Results;
use super::axes::Axes;
use super::positions::{along, shaped_like, size, upright};
use super::reduce::{lp_norm, position_of};
use crate::node::{Node, resolve};
use crate::term::term;
use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use qfuse_ir::{Binary, DType, NormKind, Op, Reduction, Unary, Value};

/// Applies an operator of the last axis to all axes from `axis` on, as if they were one.
fn over_trailing_axes(
    n: &mut Node,
    x: Value,
    axis: usize,
    op: impl FnOnce(&mut Node, Value) -> Result<Value>,
) -> Result<Value> {
    let rank = n.rank(x)?;
    let rows = n.regroup(x, (0..axis).map(|axis| axis..axis + 1).chain(std::iter::once(axis..rank)))?;
    let result = op(n, rows)?;
    if axis + 1 == rank { Ok(result) } else { shaped_like(n, result, x) }
}

/// Softmax or one of its kin, which `op` computes along a given axis. Before opset 13, they span all later axes too.
pub(super) fn softmax_family(n: &mut Node, op: fn(&mut Node, Value, usize) -> Result<Value>) -> Results {
    n.in_f32(|n| {
        let (x, is_old) = (n.input(0)?, n.opset < 13);
        let axis = n.axis(x, if is_old { 1 } else { -1 })?;
        Ok(vec![if is_old { over_trailing_axes(n, x, axis, |n, rows| op(n, rows, axis))? } else { op(n, x, axis)? }])
    })
}

pub(super) fn softmax(n: &mut Node) -> Results {
    softmax_family(n, probabilities)
}

fn probabilities(n: &mut Node, x: Value, axis: usize) -> Result<Value> {
    if n[x].dtype == DType::F64 {
        return term(log_probabilities(n, x, axis)?).exp().build(n);
    }
    let from_last = n.rank(x)? - axis;
    let rows = n.swap_axes(x, from_last, 1)?;
    let result = n.apply(Op::Softmax, &[rows])?;
    n.swap_axes(result, from_last, 1)
}

pub(super) fn log_probabilities(n: &mut Node, x: Value, axis: usize) -> Result<Value> {
    let axes = Axes::Fixed(vec![axis]);
    let shifted = term(x) - axes.reduce(n, Reduction::Max, term(x))?;
    (&shifted - axes.reduce(n, Reduction::Sum, shifted.exp())?.log()).build(n)
}

pub(super) fn first_largest(n: &mut Node, x: Value, axis: usize) -> Result<Value> {
    position_of(n, Reduction::Max, x, axis, false)?.equals(along(n, x, axis)?).cast(n[x].dtype).build(n)
}

pub(super) fn lp_normalization(n: &mut Node) -> Results {
    let x = n.input(0)?;
    let axes = Axes::Fixed(vec![n.axis(x, -1)?]);
    let norm = lp_norm(n, &axes, &term(x))?;
    Ok(vec![norm.equals(0).select(0, term(x) / &norm).build(n)?])
}

pub(super) fn mean_variance_normalization(n: &mut Node) -> Results {
    let (x, epsilon) = (n.input(0)?, n.float("epsilon")?.unwrap_or(1e-9));
    let (rank, axes) = (n.rank(x)?, n.ints("axes")?.unwrap_or_else(|| vec![0, 2, 3]));
    let axes: Vec<usize> = axes.into_iter().map(|axis| resolve(axis, rank)).try_collect()?;
    let axes = Axes::Fixed(if axes.is_empty() { (0..rank).collect() } else { axes });
    let centred = term(x) - axes.reduce(n, Reduction::Mean, term(x))?;
    let variance = axes.reduce(n, Reduction::Mean, &centred * &centred)?;
    Ok(vec![(centred / (variance.sqrt() + epsilon)).build(n)?])
}

/// Normalises each of `groups` runs of channels, and then scales and shifts each channel or each group.
fn by_groups(n: &mut Node, groups: Value, is_per_channel: bool) -> Results {
    let (x, weight, shift) = (n.input(0)?, n.input(1)?, n.input(2)?);
    let (rank, epsilon) = (n.rank(x)?, n.float("epsilon")?.unwrap_or(1e-5));
    let width = term(size(n, x, 1)?) / groups * n.size_of(x, 2..rank)?;
    let parts = [size(n, x, 0)?, groups, width.build(n)?];
    let rows = n.reshape(x, &parts)?;
    let mut y = n.apply(Op::Normalize { kind: NormKind::Layer, epsilon: epsilon.into() }, &[rows])?;
    if is_per_channel {
        y = shaped_like(n, y, x)?;
    }
    let following = n.rank(y)? - 2;
    y = (term(y) * upright(n, weight, following)? + upright(n, shift, following)?).build(n)?;
    Ok(vec![shaped_like(n, y, x)?])
}

pub(super) fn instance_normalization(n: &mut Node) -> Results {
    let x = n.input(0)?;
    let channels = size(n, x, 1)?;
    by_groups(n, channels, true)
}

pub(super) fn group_normalization(n: &mut Node) -> Results {
    ensure!(n.dtype("stash_type")?.is_none_or(|stash| stash == DType::F32), "its stash_type must be float");
    let groups = n.int("num_groups")?.filter(|&groups| groups > 0).context("it needs a positive num_groups")?;
    let groups = n.sizes([groups])?;
    by_groups(n, groups, n.opset >= 21)
}

pub(super) fn normalization(n: &mut Node, kind: NormKind) -> Results {
    let (x, weight, shift) = (n.input(0)?, n.input(1)?, n.optional(2));
    let (axis, epsilon, shape) = (n.axis(x, -1)?, n.float("epsilon")?.unwrap_or(1e-5), n.shape(x)?);
    ensure!(n.dtype("stash_type")?.is_none_or(|stash| stash == DType::F32), "its stash_type must be float");
    let op = Op::Normalize { kind, epsilon: epsilon.into() };
    let is_row = |value: Value| n[value].dtype == DType::F32 && n[value].shape.as_deref() == Some(&shape[axis..]);
    let is_plain = axis + 1 == shape.len() && is_row(weight) && shift.is_none_or(is_row);
    let wide = n.cast(x, DType::F32)?;
    let y = if is_plain {
        n.add(op, &[Some(wide), Some(weight), shift])?[0]
    } else {
        // The specification rounds to the narrow type before the weight.
        let unit = over_trailing_axes(n, wide, axis, |n, rows| n.apply(op, &[rows]))?;
        let unit = n.builder.cast(unit, n[weight].dtype)?;
        let weighted = n.binary(Binary::Mul, unit, weight)?;
        n.maybe(Binary::Add, weighted, shift)?
    };
    if !n.wants_output(1) && !n.wants_output(2) {
        return Ok(vec![y]);
    }
    let average = Op::Reduce { reduction: Reduction::Mean, axes: axis..shape.len() };
    let mean = n.apply(average.clone(), &[wide])?;
    let centred = n.binary(Binary::Sub, wide, mean)?;
    let squares = n.binary(Binary::Mul, centred, centred)?;
    let variance = n.apply(average, &[squares])?;
    let variance = n.with_number(Binary::Add, variance, epsilon)?;
    let deviation = n.unary(Unary::Sqrt, variance)?;
    Ok(vec![y, mean, n.unary(Unary::Reciprocal, deviation)?])
}
