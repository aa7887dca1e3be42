//! Padding and cropping.

use super::Results;
use super::axes::Axes;
use super::positions::{count_to, cut, is_zero, size, slab};
use crate::node::Node;
use crate::term::{Term, term};
use anyhow::{Result, bail, ensure};
use itertools::izip;
use qfuse_ir::{Op, Value};

/// What is added before and after an axis. A negative width takes away.
type Widths = [Value; 2];

/// Gives, for positions that may lie outside an axis of some size, those to read.
type Border = fn(Term, Term) -> Term;

fn growth(n: &mut Node, [before, after]: Widths) -> Result<Widths> {
    Ok([term(before).max(0).build(n)?, term(after).max(0).build(n)?])
}

fn cropped(n: &mut Node, x: Value, axis: usize, widths: Widths) -> Result<Value> {
    let grown = growth(n, widths)?;
    let (start, lost) = ((term(grown[0]) - widths[0]).build(n)?, (term(grown[1]) - widths[1]).build(n)?);
    if is_zero(n, start) && is_zero(n, lost) {
        return Ok(x);
    }
    let end = (term(size(n, x, axis)?) - lost).max(0).build(n)?;
    n.apply(Op::Slice { axis, step: 1 }, &[x, start, end])
}

fn filled(n: &mut Node, x: Value, axis: usize, widths: Widths, fill: Value) -> Result<Value> {
    let [before, after] = growth(n, widths)?;
    let mut side = |width: Value| (!is_zero(n, width)).then(|| slab(n, fill, x, axis, width)).transpose();
    let parts: Vec<Value> = [side(before)?, Some(x), side(after)?].into_iter().flatten().collect();
    let padded = n.apply(Op::Concat(axis), &parts)?;
    cropped(n, padded, axis, widths)
}

fn continued(n: &mut Node, x: Value, axis: usize, widths: Widths, border: Border) -> Result<Value> {
    let (x, [before, after]) = (cropped(n, x, axis, widths)?, growth(n, widths)?);
    if is_zero(n, before) && is_zero(n, after) {
        return Ok(x);
    }
    let size = term(size(n, x, axis)?);
    let length = (&size + before + after).build(n)?;
    let sources = border(term(count_to(n, length)?) - before, size.max(1)).build(n)?;
    n.apply(Op::Gather(axis), &[x, sources])
}

fn reflected(position: Term, size: Term) -> Term {
    let period = (size * 2 - 2).max(1);
    let phase = position.abs().remainder(&period);
    phase.min(period - &phase)
}

fn listed_or_all(n: &mut Node, x: Value, index: usize) -> Result<Axes> {
    let rank = n.rank(x)?;
    Ok(Axes::read(n, index, rank)?.unwrap_or_else(|| Axes::Fixed((0..rank).collect())))
}

pub(super) fn pad(n: &mut Node) -> Results {
    let mut x = n.input(0)?;
    let border: Option<Border> = match n.string("mode")?.as_deref() {
        None | Some("constant") => None,
        Some("edge") => Some(|position, size| position.max(0).min(size - 1)),
        Some("reflect") => Some(reflected),
        // A negative index counts from the end already.
        Some("wrap") => Some(|position, size| position.remainder(&size)),
        Some(other) => bail!("the mode '{other}' is unknown"),
    };
    let pads = match n.ints("pads")? {
        Some(pads) => n.sizes(pads)?,
        None => n.input(1)?,
    };
    let (axes, number) = (listed_or_all(n, x, 3)?, n.float("value")?.unwrap_or(0.0));
    let fill = match n.optional(2) {
        Some(fill) => n.reshape(fill, &[])?,
        None => n.builder.scalar(n[x].dtype, number.into())?,
    };
    let count = axes.count(n)?;
    ensure!(n.length(pads)? == 2 * count, "it needs two pads for each of its {count} axes");
    let (before, after) = (cut(n, pads, 0, [0, count as i64])?, cut(n, pads, 0, [count as i64, i64::MAX])?);
    for (axis, before, after) in izip!(axes.candidates(), axes.spread(n, before, 0)?, axes.spread(n, after, 0)?) {
        x = match border {
            Some(border) => continued(n, x, axis, [before, after], border)?,
            None => filled(n, x, axis, [before, after], fill)?,
        };
    }
    Ok(vec![x])
}

pub(super) fn center_crop_pad(n: &mut Node) -> Results {
    let (mut x, target) = (n.input(0)?, n.input(1)?);
    let (axes, zero) = (listed_or_all(n, x, 2)?, n.builder.scalar(n[x].dtype, 0.0)?);
    ensure!(n.length(target)? == axes.count(n)?, "it needs one size for each axis");
    for (axis, target) in izip!(axes.candidates(), axes.spread(n, target, 0)?) {
        let change = term(target) - size(n, x, axis)?;
        let widths = [(&change / 2).build(n)?, (&change - &change / 2).build(n)?];
        x = filled(n, x, axis, widths, zero)?;
    }
    Ok(vec![x])
}
