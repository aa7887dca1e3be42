//! Running totals, in rounds that each double the number of elements that a total covers.

use super::Results;
use super::axes::{fed, resolve_fed};
use super::positions::{cut, shaped_like, size, sizes, slab};
use crate::node::{Node, resolve};
use crate::term::{Term, term};
use anyhow::{Context, Result};
use itertools::Itertools;
use qfuse_ir::{Bodies, Builder, DType, Dim, Op, Port, Type, Value};
use std::sync::Arc;

/// Must be associative.
type Combine = fn(Term, Term) -> Term;

/// Combines each element with the one `reach` before it.
fn round(builder: &mut Builder, x: Value, axis: usize, reach: Value, combine: Combine) -> Result<Value> {
    let (first, last, back) = (builder.sizes([0usize])?, builder.sizes([i64::MAX])?, term(reach).negated());
    let back = back.build(builder)?;
    let mut part = |start, end| builder.apply(Op::Slice { axis, step: 1 }, &[x, start, end]);
    let (done, earlier, later) = (part(first, reach)?, part(first, back)?, part(reach, last)?);
    let combined = combine(term(earlier), term(later)).build(builder)?;
    builder.apply(Op::Concat(axis), &[done, combined])
}

fn running(n: &mut Node, x: Value, axis: usize, combine: Combine) -> Result<Value> {
    let shape = n.shape(x)?;
    if let Some(length) = shape[axis].size() {
        let reaches = std::iter::successors(Some(1usize), |reach| reach.checked_mul(2));
        return reaches.take_while(|&reach| reach < length).try_fold(x, |x, reach| {
            let reach = n.sizes([reach])?;
            round(n, x, axis, reach, combine)
        });
    }
    let mut body = n.nested();
    let mut input = |name: &str, dtype, shape: &[Dim]| {
        body.apply(Op::Input(Port { name: name.into(), ty: Type::new(dtype, shape.iter().cloned()) }), &[])
    };
    input("turn", DType::I64, &[])?;
    input("going", DType::Bool, &[])?;
    let totals = input("totals", n[x].dtype, &vec![Dim::Unknown; shape.len()])?;
    let reach = input("reach", DType::I64, &[Dim::Fixed(1)])?;
    let doubled = term(reach) * 2;
    let outputs = [
        ("going", doubled.below(size(&mut body, totals, axis)?).build(&mut body)?),
        ("totals", round(&mut body, totals, axis, reach, combine)?),
        ("reach", doubled.build(&mut body)?),
    ];
    let body = Bodies(Arc::new([body.finish(outputs.map(|(name, value)| (name.into(), value)).into())]));
    let operands = [None, Some(n.scalar(DType::Bool, 1.0)?), Some(x), Some(n.sizes([1usize])?)];
    let totals = n.add(Op::Loop { body, carried: 2 }, &operands)?[0];
    shaped_like(n, totals, x)
}

fn with_first(n: &mut Node, x: Value, axis: usize, first: f64) -> Result<Value> {
    let (first, one) = (n.builder.scalar(n[x].dtype, first)?, n.sizes([1usize])?);
    let first = slab(n, first, x, axis, one)?;
    n.apply(Op::Concat(axis), &[first, x])
}

/// The product along `axis`, which stays.
pub(super) fn product(n: &mut Node, x: Value, axis: usize) -> Result<Value> {
    let factors = with_first(n, x, axis, 1.0)?;
    let products = running(n, factors, axis, |a, b| a * b)?;
    cut(n, products, axis, [-1, i64::MAX])
}

/// `x` with three axes: those before `axis`, that one, and those after it.
fn around(n: &mut Node, x: Value, axis: Value) -> Result<Value> {
    let sizes = sizes(n, x)?;
    let (axis, one) = (term(resolve_fed(n, axis, sizes.len())?), term(n.sizes([1usize])?));
    let groups: [fn(&Term, i32) -> Term; 3] = [|a, b| a.above(b), |a, b| a.equals(b), |a, b| a.below(b)];
    let total = |belongs: fn(&Term, i32) -> Term| {
        (0..).zip(&sizes).fold(one.clone(), |total, (index, &size)| total * belongs(&axis, index).select(size, 1))
    };
    let parts: Vec<Value> = groups.into_iter().map(|belongs| total(belongs).build(n)).try_collect()?;
    n.reshape(x, &parts)
}

pub(super) fn cumulative(n: &mut Node, neutral: f64, combine: Combine) -> Results {
    let (x, exclusive, reverse) = (n.input(0)?, n.flag("exclusive", false)?, n.flag("reverse", false)?);
    let (mut y, axis) = match fed(n, 1) {
        Some(axis) => (around(n, x, axis)?, 1),
        None => {
            let axis = n.list("axis", 1)?.and_then(|axes| axes.into_iter().exactly_one().ok());
            (x, resolve(axis.context("it needs one axis")?, n.rank(x)?)?)
        }
    };
    let oriented = |n: &mut Node, y: Value| if reverse { n.reversed(y, axis) } else { Ok(y) };
    y = oriented(n, y)?;
    if exclusive {
        y = with_first(n, y, axis, neutral)?;
        y = cut(n, y, axis, [0, -1])?;
    }
    y = running(n, y, axis, combine)?;
    y = oriented(n, y)?;
    Ok(vec![shaped_like(n, y, x)?])
}

pub(super) fn log_cum_sum_exp(n: &mut Node) -> Results {
    let x = n.input(0)?;
    let axis = n.axis(x, 0)?;
    // Equal infinities have no difference.
    let combine: Combine = |a, b| a.max(&b) + a.equals(&b).select(0, (&a - &b).abs()).negated().exp().log1p();
    Ok(vec![running(n, x, axis, combine)?])
}
