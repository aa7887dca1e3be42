//! Operators that address single elements, as a `Gather` from a flattened table.

use super::positions::{along, count_to, positions, size, upright};
use super::{Results, foreign};
use crate::node::{Node, resolve};
use crate::term::term;
use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use qfuse_ir::{Op, Tensor, Value};

/// `x` with its first `axes` axes as one.
fn as_table(n: &mut Node, x: Value, axes: usize) -> Result<Value> {
    let rest = (axes..n.rank(x)?).map(|axis| axis..axis + 1);
    n.regroup(x, std::iter::once(0..axes).chain(rest))
}

/// NumPy's `x[a, b, ...]`, in which the indices broadcast.
pub(super) fn pick(n: &mut Node, x: Value, indices: &[Value]) -> Result<Value> {
    ensure!((1..=n.rank(x)?).contains(&indices.len()), "it has {} indices for rank {}", indices.len(), n.rank(x)?);
    let mut flat = None;
    for (axis, &index) in indices.iter().enumerate() {
        // Looking a position up resolves a negative index, and checks it against its own axis.
        let size = size(n, x, axis)?;
        let (positions, size) = (count_to(n, size)?, n.reshape(size, &[])?);
        let position = n.apply(Op::Gather(0), &[positions, index])?;
        flat = Some(flat.map_or(Ok(position), |outer| (term(outer) * size + position).build(n))?);
    }
    let operands = [Some(as_table(n, x, indices.len())?), flat];
    Ok(n.add(Op::Gather(0), &operands)?[0])
}

pub(super) fn pick_along(n: &mut Node, x: Value, indices: Value, axis: usize) -> Result<Value> {
    ensure!(n.rank(x)? == n.rank(indices)?, "its data and its indices differ in rank");
    let axes = 0..n.rank(x)?;
    let all: Vec<_> = axes.map(|own| if own == axis { Ok(indices) } else { along(n, indices, own) }).try_collect()?;
    pick(n, x, &all)
}

pub(super) fn gather_elements(n: &mut Node) -> Results {
    let (x, indices) = (n.input(0)?, n.input(1)?);
    let axis = n.axis(x, 0)?;
    Ok(vec![pick_along(n, x, indices, axis)?])
}

pub(super) fn gather_nd(n: &mut Node) -> Results {
    let (x, tuples) = (n.input(0)?, n.input(1)?);
    let shape = n.shape(tuples)?;
    let width = shape.last().and_then(|width| width.size()).context("its indices need a fixed last axis")?;
    let batch_axes = usize::try_from(n.int("batch_dims")?.unwrap_or(0)).ok().filter(|&count| count < shape.len());
    let (batch_axes, last) = (batch_axes.context("its batch_dims is out of range")?, shape.len() - 1);
    ensure!(batch_axes + width <= n.rank(x)?, "its indices address more axes than its data has");
    let mut indices = vec![];
    for axis in 0..batch_axes {
        let positions = positions(n, tuples, axis)?;
        indices.push(upright(n, positions, last - 1 - axis)?);
    }
    for component in 0..width {
        let component = n.tensor(Tensor::scalar(component as i64))?;
        indices.push(n.apply(Op::Gather(last), &[tuples, component])?);
    }
    Ok(vec![pick(n, x, &indices)?])
}

/// An assignment to places that are known now, as a choice between each old entry and an update.
pub(super) fn scatter_nd(n: &mut Node) -> Results {
    const MOST_ENTRIES: usize = 1 << 24;
    let (x, updates) = (n.input(0)?, n.input(2)?);
    ensure!(n.string("reduction")?.is_none_or(|how| how == "none"), "it does not only assign");
    let tuples = n.constant(n.input(1)?).context("its indices are not constant")?.clone();
    let width = tuples.shape().last().copied().filter(|&width| width > 0).context("its indices are empty")?;
    let sizes = n.shape(x)?.get(..width).and_then(|sizes| sizes.iter().map(|size| size.size()).collect());
    let sizes: Vec<usize> = sizes.context("the axes that it addresses are not fixed")?;
    let entries = sizes.iter().try_fold(1usize, |count, &size| count.checked_mul(size));
    let entries = entries.filter(|&entries| entries <= MOST_ENTRIES).context("its data is too large")?;
    let sources = n.made(entries, || {
        let mut sources = (0..entries as i64).collect_vec();
        for (update, tuple) in tuples.to_i64().chunks(width).enumerate() {
            let mut indices = tuple.iter().zip(&sizes);
            let place = indices.try_fold(0, |outer, (&index, &size)| resolve(index, size).map(|at| outer * size + at));
            sources[place.ok().with_context(|| format!("index {tuple:?} is out of range"))?] =
                (entries + update) as i64;
        }
        Ok(Tensor::new(&sizes, sources))
    })?;
    let parts = [as_table(n, x, width)?, as_table(n, updates, tuples.shape().len() - 1)?];
    let operands = [n.apply(Op::Concat(0), &parts)?, sources];
    Ok(vec![n.apply(Op::Gather(0), &operands)?])
}

pub(super) fn compress(n: &mut Node) -> Results {
    let (x, condition) = (n.input(0)?, n.input(1)?);
    ensure!(n.rank(condition)? == 1, "its condition must have rank 1");
    let (x, axis) = match n.int("axis")? {
        Some(axis) => (x, resolve(axis, n.rank(x)?)?),
        None => (as_table(n, x, n.rank(x)?)?, 0),
    };
    n.inputs = vec![Some(condition)];
    let positions = foreign::translate(n, "NonZero", vec![])?[0];
    let positions = as_table(n, positions, 2)?;
    Ok(vec![n.apply(Op::Gather(axis), &[x, positions])?])
}

pub(super) fn reverse_sequence(n: &mut Node) -> Results {
    let (x, lengths) = (n.input(0)?, n.input(1)?);
    let (batch, time) = (n.int("batch_axis")?.unwrap_or(1), n.int("time_axis")?.unwrap_or(0));
    ensure!(matches!((batch, time), (0, 1) | (1, 0)), "its batch and time axes must be 0 and 1");
    let mut indices = vec![];
    for axis in 0..2 {
        let positions = positions(n, x, axis)?;
        indices.push(upright(n, positions, 1 - axis)?);
    }
    let (lengths, now) = (term(upright(n, lengths, time as usize)?), term(indices[time as usize]));
    indices[time as usize] = now.below(&lengths).select(&lengths - 1 - &now, &now).build(n)?;
    Ok(vec![pick(n, x, &indices)?])
}
