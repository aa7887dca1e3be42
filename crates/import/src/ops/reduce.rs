//! The Reduce family, and the positions of extremes.

use super::Results;
use super::axes::{Axes, census};
use super::cumulative::product;
use super::positions::{along, size, sizes};
use super::shape::without_axes;
use crate::node::Node;
use crate::term::{Term, term};
use anyhow::{Result, ensure};
use itertools::Itertools;
use qfuse_ir::{Binary, DType, Op, Reduction, Unary, Value};
use std::ops::Range;

impl Axes {
    /// Applies `fold`, which leaves a run of axes with size 1, to these axes.
    fn fold(
        &self,
        n: &mut Node,
        mut x: Value,
        fold: impl Fn(&mut Node, Value, Range<usize>) -> Result<Value>,
    ) -> Result<Value> {
        let Self::Fed { list, rank } = *self else {
            return self.runs().into_iter().rev().try_fold(x, |x, run| fold(n, x, run));
        };
        // Each axis is split in two, of which the second is folded. The call decides which of them has size 1.
        let [listed, _] = census(n, list, rank)?;
        for axis in (0..rank).rev() {
            let (listed, mut parts) = (term(n.element(listed, axis)?), sizes(n, x)?);
            let halves = [listed.select(1, parts[axis]).build(n)?, listed.select(parts[axis], 1).build(n)?];
            parts.splice(axis..=axis, halves);
            let split = n.reshape(x, &parts)?;
            let folded = fold(n, split, axis + 1..axis + 2)?;
            x = without_axes(n, folded, &[axis + 1])?;
        }
        Ok(x)
    }

    fn runs(&self) -> Vec<Range<usize>> {
        let single = self.candidates().into_iter().sorted().dedup().map(|axis| axis..axis + 1);
        single.coalesce(|a, b| if a.end == b.start { Ok(a.start..b.end) } else { Err((a, b)) }).collect()
    }

    /// The reduced axes stay, with size 1.
    pub(super) fn reduce(&self, n: &mut Node, reduction: Reduction, x: Term) -> Result<Term> {
        let x = x.build(n)?;
        // A mean of truncated means would be wrong.
        let is_one_step = matches!(self, Self::Fixed(_)) && self.runs().len() < 2;
        let is_exact = is_one_step || reduction != Reduction::Mean || n[x].dtype.is_float();
        ensure!(is_exact, "on integers its axes must be constant and neighbours");
        self.fold(n, x, |n, x, axes| n.apply(Op::Reduce { reduction, axes }, &[x])).map(term)
    }
}

/// Reads the attributes that the family shares, and leaves the arithmetic to `formula`.
fn family(n: &mut Node, formula: impl FnOnce(&mut Node, &Axes, Term) -> Result<Term>) -> Results {
    n.in_f32(|n| {
        let x = n.input(0)?;
        let (rank, keep) = (n.rank(x)?, n.flag("keepdims", true)?);
        let mut axes = Axes::read(n, 1, rank)?.unwrap_or(Axes::Fixed(vec![]));
        if !n.flag("noop_with_empty_axes", false)? && axes.count(n)? == 0 {
            axes = Axes::Fixed((0..rank).collect());
        }
        let y = formula(n, &axes, term(x))?.build(n)?;
        Ok(vec![if keep { y } else { axes.squeeze(n, y)? }])
    })
}

pub(super) fn plain(n: &mut Node, reduction: Reduction) -> Results {
    family(n, |n, axes, x| axes.reduce(n, reduction, x))
}

/// `after(sum(before(x)))`
pub(super) fn sum(n: &mut Node, before: fn(&Term) -> Term, after: fn(&Term) -> Term) -> Results {
    family(n, |n, axes, x| Ok(after(&axes.reduce(n, Reduction::Sum, before(&x))?)))
}

pub(super) fn prod(n: &mut Node) -> Results {
    family(n, |n, axes, x| {
        let x = x.build(n)?;
        axes.fold(n, x, |n, x, mut run| run.try_fold(x, |x, axis| product(n, x, axis))).map(term)
    })
}

pub(super) fn log_sum_exp(n: &mut Node) -> Results {
    family(n, |n, axes, x| {
        let top = axes.reduce(n, Reduction::Max, x.clone())?;
        let shift = top.abs().below(f64::INFINITY).select(&top, 0);
        Ok(axes.reduce(n, Reduction::Sum, (x - &shift).exp())?.log() + shift)
    })
}

/// The first or last position of the extreme along `axis`, which stays. As in NumPy, a NaN is the extreme.
pub(super) fn position_of(n: &mut Node, extreme: Reduction, x: Value, axis: usize, last: bool) -> Result<Term> {
    let axes = Axes::Fixed(vec![axis]);
    let mut hit = axes.reduce(n, extreme, term(x))?.equals(x);
    if n[x].dtype.is_float() {
        hit = hit | term(x).unary(Unary::IsNan);
    }
    let (choice, miss) = if last { (Reduction::Max, term(0)) } else { (Reduction::Min, term(size(n, x, axis)?)) };
    let positions = hit.select(along(n, x, axis)?, miss);
    axes.reduce(n, choice, positions)
}

pub(super) fn arg(n: &mut Node, extreme: Reduction) -> Results {
    let x = n.input(0)?;
    let (axis, keep, last) = (n.axis(x, 0)?, n.flag("keepdims", true)?, n.flag("select_last_index", false)?);
    let y = position_of(n, extreme, x, axis, last)?.build(n)?;
    Ok(vec![if keep { y } else { without_axes(n, y, &[axis])? }])
}

fn spatial_axes(n: &Node) -> Result<(Term, Axes)> {
    let x = n.input(0)?;
    Ok((term(x), Axes::Fixed((2..n.rank(x)?).collect())))
}

pub(super) fn global_max_pool(n: &mut Node) -> Results {
    let (x, axes) = spatial_axes(n)?;
    Ok(vec![axes.reduce(n, Reduction::Max, x)?.build(n)?])
}

/// The norm whose order is the attribute `p`.
pub(super) fn lp_norm(n: &mut Node, axes: &Axes, x: &Term) -> Result<Term> {
    let power = |x: Term, exponent: f64| x.binary(Binary::Pow, exponent);
    match n.int("p")?.unwrap_or(2) {
        1 => axes.reduce(n, Reduction::Sum, x.abs()),
        2 => Ok(axes.reduce(n, Reduction::Sum, x * x)?.sqrt()),
        p => {
            ensure!(p > 0, "its p must be positive");
            let (dtype, powers) = (n[n.input(0)?].dtype, power(x.abs().cast(DType::F64), p as f64));
            Ok(power(axes.reduce(n, Reduction::Sum, powers)?, (p as f64).recip()).cast(dtype))
        }
    }
}

pub(super) fn global_lp_pool(n: &mut Node) -> Results {
    let (x, axes) = spatial_axes(n)?;
    Ok(vec![lp_norm(n, &axes, &x)?.build(n)?])
}
