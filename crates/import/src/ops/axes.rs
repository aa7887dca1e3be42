//! Lists of axes. Those that only a call knows become integer arithmetic on shapes, so the rank stays known.

use super::positions::{positions, size, upright};
use super::shape::without_axes;
use crate::node::{Node, resolve};
use crate::term::term;
use anyhow::Result;
use itertools::Itertools;
use qfuse_ir::{DType, Op, Reduction, Value, byte_count};

pub(super) enum Axes {
    Fixed(Vec<usize>),
    /// A vector of axes, none negative, among `rank`.
    Fed {
        list: Value,
        rank: usize,
    },
}

/// The input at `index`, if its elements are known only at run time.
pub(super) fn fed(n: &Node, index: usize) -> Option<Value> {
    n.optional(index).filter(|&value| n.constant(value).is_none())
}

/// Axes counted from the first. The lookup fails a call in which one is out of range.
pub(super) fn resolve_fed(n: &mut Node, axes: Value, rank: usize) -> Result<Value> {
    let operands = [n.sizes(0..rank)?, n.builder.regroup(axes, std::iter::once(0..n.rank(axes)?))?];
    n.apply(Op::Gather(0), &operands)
}

fn row_totals(n: &mut Node, reduction: Reduction, matrix: Value) -> Result<Value> {
    let column = n.reduce(reduction, matrix, 1)?;
    without_axes(n, column, &[1])
}

/// A matrix that tells, for each number below `count`, which elements of `list` equal it.
fn matches(n: &mut Node, list: Value, count: usize) -> Result<Value> {
    let numbers = n.sizes(0..count)?;
    term(upright(n, numbers, 1)?).equals(list).build(n)
}

/// For each axis: whether it is listed, and how many before it are not.
pub(super) fn census(n: &mut Node, list: Value, rank: usize) -> Result<[Value; 2]> {
    let (hits, all) = (matches(n, list, rank)?, n.sizes(0..rank)?);
    let listed = row_totals(n, Reduction::Max, hits)?;
    let earlier = (term(all).below(upright(n, all, 1)?) & term(listed).inverted()).cast(DType::I64).build(n)?;
    Ok([listed, row_totals(n, Reduction::Sum, earlier)?])
}

impl Axes {
    /// The attribute `axes`, or the input at `index`.
    pub fn read(n: &mut Node, index: usize, rank: usize) -> Result<Option<Self>> {
        Ok(Some(match fed(n, index) {
            Some(list) if n.length(list)? == 0 => Self::Fixed(vec![]),
            Some(list) => Self::Fed { list: resolve_fed(n, list, rank)?, rank },
            None => match n.list("axes", index)? {
                Some(axes) => Self::Fixed(axes.into_iter().map(|axis| resolve(axis, rank)).try_collect()?),
                None => return Ok(None),
            },
        }))
    }

    pub fn count(&self, n: &Node) -> Result<usize> {
        match self {
            Self::Fixed(axes) => Ok(axes.len()),
            Self::Fed { list, .. } => n.length(*list),
        }
    }

    /// The axes that may be listed.
    pub fn candidates(&self) -> Vec<usize> {
        match self {
            Self::Fixed(axes) => axes.clone(),
            Self::Fed { rank, .. } => (0..*rank).collect(),
        }
    }

    /// Given one of `values` for each listed axis, gives one for each candidate.
    pub fn spread(&self, n: &mut Node, values: Value, default: i64) -> Result<Vec<Value>> {
        let mut values = n.cast(values, DType::I64)?;
        if let Self::Fed { list, rank } = *self {
            let picked = term(matches(n, list, rank)?).select(values, 0).build(n)?;
            let ([listed, _], default) = (census(n, list, rank)?, n.sizes([default])?);
            values = term(listed).select(row_totals(n, Reduction::Sum, picked)?, default).build(n)?;
        }
        (0..self.candidates().len()).map(|index| n.element(values, index)).collect()
    }

    /// Removes these axes, which have size 1.
    pub fn squeeze(&self, n: &mut Node, x: Value) -> Result<Value> {
        let (list, rank) = match self {
            Self::Fixed(axes) => return without_axes(n, x, axes),
            Self::Fed { list, rank } => (*list, *rank),
        };
        let ([listed, places], shape) = (census(n, list, rank)?, n.apply(Op::Shape, &[x])?);
        let lands = matches(n, places, rank.saturating_sub(self.count(n)?))?;
        let kept = (term(lands) & term(listed).inverted()).select(shape, 0).build(n)?;
        let target = row_totals(n, Reduction::Sum, kept)?;
        n.apply(Op::Reshape, &[x, target])
    }
}

/// The rank of `x` with `count` more axes.
pub(super) fn with_more_axes(n: &Node, x: Value, count: usize) -> Result<usize> {
    let rank = n.rank(x)? + count;
    byte_count(n[x].dtype, &vec![1; rank]).and(Ok(rank))
}

pub(super) fn unsqueeze_fed(n: &mut Node, x: Value, axes: Value) -> Result<Value> {
    let rank = with_more_axes(n, x, n.length(axes)?)?;
    let list = resolve_fed(n, axes, rank)?;
    let ([listed, places], parts) = (census(n, list, rank)?, [n.apply(Op::Shape, &[x])?, n.sizes([1usize])?]);
    let old = n.apply(Op::Concat(0), &parts)?;
    let target = term(listed).select(1, n.apply(Op::Gather(0), &[old, places])?).build(n)?;
    n.apply(Op::Reshape, &[x, target])
}

/// A slice whose step only a call knows. Of the two directions, the one that is not taken is empty.
pub(super) fn slice_fed(n: &mut Node, x: Value, axis: usize, [start, end, step]: [Value; 3]) -> Result<Value> {
    let (positions, step, mut runs) = (positions(n, x, axis)?, term(step), vec![]);
    for (direction, taken) in [(1, step.above(0)), (-1, step.below(0))] {
        let operands = [positions, taken.select(start, 0).build(n)?, taken.select(end, 0).build(n)?];
        runs.push(n.apply(Op::Slice { axis: 0, step: direction }, &operands)?);
    }
    let run = n.apply(Op::Concat(0), &runs)?;
    let operands = [n.sizes([0usize])?, size(n, run, 0)?, step.max(n.sizes([-i64::MAX])?).abs().build(n)?];
    let strides = n.apply(Op::Range, &operands)?;
    let indices = n.apply(Op::Gather(0), &[run, strides])?;
    n.apply(Op::Gather(axis), &[x, indices])
}
