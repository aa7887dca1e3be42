//! Reductions, and the operators built on them.

use super::Results;
use super::shape::without_axes;
use crate::node::{Node, resolve};
use anyhow::{Result, ensure};
use itertools::Itertools;
use qfuse_ir::{Binary, DType, NormKind, Op, Reduction, Unary, Value};

pub(super) fn reduce(n: &mut Node, reduction: Reduction) -> Results {
    let (mut x, axes) = (n.input(0)?, n.list("axes", 1)?.unwrap_or_default());
    let (rank, keep) = (n.rank(x)?, n.flag("keepdims", true)?);
    let mut axes: Vec<usize> = axes.into_iter().map(|axis| resolve(axis, rank)).try_collect()?;
    if !n.flag("noop_with_empty_axes", false)? && axes.is_empty() {
        axes = (0..rank).collect();
    }
    let runs = axes.iter().sorted().dedup().map(|&axis| axis..axis + 1);
    let runs = runs.coalesce(|a, b| if a.end == b.start { Ok(a.start..b.end) } else { Err((a, b)) }).collect_vec();
    ensure!(runs.len() < 2 || reduction != Reduction::Mean || n[x].dtype.is_float(), "its axes must be neighbours");
    for axes in runs.into_iter().rev() {
        x = n.apply(Op::Reduce { reduction, axes }, &[x])?;
    }
    Ok(vec![if keep { x } else { without_axes(n, x, &axes)? }])
}

pub(super) fn reduce_l2(n: &mut Node) -> Results {
    let x = n.input(0)?;
    n.inputs[0] = Some(n.binary(Binary::Mul, x, x)?);
    let squares = reduce(n, Reduction::Sum)?[0];
    Ok(vec![n.unary(Unary::Sqrt, squares)?])
}

/// Applies an operator of the last axis to all axes from `axis` on, as if they were one.
fn over_trailing_axes(n: &mut Node, x: Value, axis: usize, op: Op) -> Result<Value> {
    let (rank, shape) = (n.rank(x)?, n.apply(Op::Shape, &[x])?);
    let rows = n.regroup(x, (0..axis).map(|axis| axis..axis + 1).chain(std::iter::once(axis..rank)))?;
    let result = n.apply(op, &[rows])?;
    if axis + 1 == rank { Ok(result) } else { n.apply(Op::Reshape, &[result, shape]) }
}

pub(super) fn softmax(n: &mut Node) -> Results {
    let x = n.input(0)?;
    if n.opset < 13 {
        let axis = n.axis(x, 1)?;
        return Ok(vec![over_trailing_axes(n, x, axis, Op::Softmax)?]);
    }
    let from_last = n.rank(x)? - n.axis(x, -1)?;
    let rows = n.swap_axes(x, from_last, 1)?;
    let result = n.apply(Op::Softmax, &[rows])?;
    Ok(vec![n.swap_axes(result, from_last, 1)?])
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
        let unit = over_trailing_axes(n, wide, axis, op)?;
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
