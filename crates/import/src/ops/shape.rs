use super::axes::{Axes, fed, slice_fed, unsqueeze_fed, with_more_axes};
use super::{Results, same};
use crate::node::{Node, resolve};
use anyhow::{Context, Result, bail, ensure};
use itertools::{Itertools, izip};
use qfuse_ir::{Binary, DType, Dim, Op, Tensor, Value};

pub(super) fn constant(n: &mut Node) -> Results {
    let given = [
        n.tensor_attribute("value")?,
        n.float("value_float")?.map(Tensor::scalar),
        n.floats("value_floats")?.map(Tensor::vector),
        n.int("value_int")?.map(Tensor::scalar),
        n.ints("value_ints")?.map(Tensor::vector),
    ];
    n.refuse_unread_attributes()?;
    Ok(vec![n.tensor(given.into_iter().flatten().next().context("it has no value")?)?])
}

pub(super) fn constant_of_shape(n: &mut Node) -> Results {
    let value = n.tensor_attribute("value")?.unwrap_or(Tensor::scalar(0f32)).reshaped(&[])?;
    let operands = [n.tensor(value)?, n.input(0)?];
    Ok(vec![n.apply(Op::Expand, &operands)?])
}

pub(super) fn shape(n: &mut Node) -> Results {
    let (start, end) = (n.int("start")?.unwrap_or(0), n.int("end")?.unwrap_or(i64::MAX));
    let operands = [same(n, Op::Shape)?[0], n.sizes([start])?, n.sizes([end])?];
    Ok(vec![n.apply(Op::Slice { axis: 0, step: 1 }, &operands)?])
}

pub(super) fn size(n: &mut Node) -> Results {
    let x = n.input(0)?;
    let size = n.builder.size_of(x, 0..n.rank(x)?)?;
    Ok(vec![n.reshape(size, &[])?])
}

pub(super) fn reshape(n: &mut Node) -> Results {
    let (x, mut target) = (n.input(0)?, n.input(1)?);
    // A 0 copies the input's size. A size that comes from a symbol is taken not to be 0.
    let may_be_zero = |size: &Dim| size.is(0) || !size.is_known();
    if !n.flag("allowzero", false)? && n[target].elements.as_ref().is_none_or(|sizes| sizes.iter().any(may_be_zero)) {
        let (rank, mut parts) = (n.rank(x)?, vec![]);
        for axis in 0..n.length(target)? {
            let size = n.element(target, axis)?;
            if axis < rank && n[size].elements.as_ref().is_none_or(|size| may_be_zero(&size[0])) {
                let operands = [n.with_number(Binary::Equal, size, 0.0)?, n.size_of(x, axis..axis + 1)?, size];
                parts.push(n.apply(Op::Where, &operands)?);
            } else {
                parts.push(size);
            }
        }
        target = if parts.is_empty() { target } else { n.apply(Op::Concat(0), &parts)? };
    }
    Ok(vec![n.apply(Op::Reshape, &[x, target])?])
}

pub(super) fn flatten(n: &mut Node) -> Results {
    let (x, axis) = (n.input(0)?, n.int("axis")?.unwrap_or(1));
    let rank = n.rank(x)?;
    let axis = if axis == rank as i64 { rank } else { resolve(axis, rank)? };
    Ok(vec![n.regroup(x, [0..axis, axis..rank])?])
}

fn distinct_axes(axes: &[i64], rank: usize) -> Result<Vec<usize>> {
    let axes: Vec<usize> = axes.iter().map(|&axis| resolve(axis, rank)).try_collect()?;
    ensure!(axes.iter().all_unique(), "an axis is named twice");
    Ok(axes)
}

pub(super) fn unsqueeze(n: &mut Node) -> Results {
    if let Some(axes) = fed(n, 1) {
        return Ok(vec![unsqueeze_fed(n, n.input(0)?, axes)?]);
    }
    let (x, axes) = (n.input(0)?, n.list("axes", 1)?.context("it names no axes")?);
    let rank = with_more_axes(n, x, axes.len())?;
    let (axes, mut next) = (distinct_axes(&axes, rank)?, 0);
    let runs = (0..rank).map(|axis| {
        let start = next;
        next += usize::from(!axes.contains(&axis));
        start..next
    });
    Ok(vec![n.regroup(x, runs)?])
}

pub(super) fn without_axes(n: &mut Node, x: Value, axes: &[usize]) -> Result<Value> {
    let kept = (0..n.rank(x)?).filter(|axis| !axes.contains(axis));
    n.regroup(x, kept.map(|axis| axis..axis + 1))
}

pub(super) fn squeeze(n: &mut Node) -> Results {
    let x = n.input(0)?;
    let axes = match Axes::read(n, 1, n.rank(x)?)? {
        Some(axes) => axes,
        None => {
            let shape = n[x].fixed_shape().context("without axes it needs a fixed shape")?;
            Axes::Fixed(shape.iter().positions(|&size| size == 1).collect())
        }
    };
    Ok(vec![axes.squeeze(n, x)?])
}

pub(super) fn transpose(n: &mut Node) -> Results {
    let rank = n.rank(n.input(0)?)?;
    let order = n.ints("perm")?.map_or_else(|| Ok((0..rank).rev().collect()), |order| distinct_axes(&order, rank))?;
    same(n, Op::Transpose(order))
}

pub(super) fn concat(n: &mut Node) -> Results {
    let axis = n.axis(n.input(0)?, 1)?;
    same(n, Op::Concat(axis))
}

pub(super) fn gather(n: &mut Node) -> Results {
    let axis = n.axis(n.input(0)?, 0)?;
    same(n, Op::Gather(axis))
}

pub(super) fn slice(n: &mut Node) -> Results {
    let mut x = n.input(0)?;
    let mut bounds = |name: &str, input: usize| match n.ints(name)? {
        Some(values) => n.sizes(values),
        None => n.input(input),
    };
    let (starts, ends) = (bounds("starts", 1)?, bounds("ends", 2)?);
    let count = n.length(starts)?;
    ensure!(count <= n.rank(x)?, "it has more starts than axes");
    let axes = Axes::read(n, 3, n.rank(x)?)?.unwrap_or_else(|| Axes::Fixed((0..count).collect()));
    ensure!(axes.candidates().iter().all_unique(), "an axis is named twice");
    let steps = n.optional(4).map_or_else(|| n.sizes(vec![1usize; count]), Ok)?;
    ensure!(axes.count(n)? == count && n.length(steps)? == count, "its starts, axes and steps differ in length");
    let bounds = izip!(axes.spread(n, starts, 0)?, axes.spread(n, ends, i64::MAX)?, axes.spread(n, steps, 1)?);
    for (axis, (start, end, step)) in axes.candidates().into_iter().zip(bounds) {
        x = match n[step].elements.as_deref() {
            Some(&[Dim::Fixed(step)]) => n.apply(Op::Slice { axis, step }, &[x, start, end])?,
            _ => slice_fed(n, x, axis, [start, end, step])?,
        };
    }
    Ok(vec![x])
}

pub(super) fn split(n: &mut Node) -> Results {
    let (x, parts) = (n.input(0)?, n.outputs.len());
    let axis = n.axis(x, 0)?;
    ensure!(
        n.int("num_outputs")?.is_none_or(|count| count == parts as i64),
        "num_outputs is not its number of outputs"
    );
    let lengths = match n.ints("split")? {
        Some(lengths) => n.sizes(lengths)?,
        None if n.optional(1).is_some() => n.input(1)?,
        None => {
            let size = n.size_of(x, axis..axis + 1)?;
            let rounded_up = n.with_number(Binary::Add, size, parts as f32 - 1.0)?;
            let length = n.with_number(Binary::Div, rounded_up, parts as f32)?;
            n.apply(Op::Concat(0), &vec![length; parts])?
        }
    };
    ensure!(n.length(lengths)? == parts, "it has {parts} outputs, but another number of lengths");
    let mut start = n.sizes([0usize])?;
    let part = |index: usize| {
        let length = n.element(lengths, index)?;
        let end = n.binary(Binary::Add, start, length)?;
        n.apply(Op::Slice { axis, step: 1 }, &[x, std::mem::replace(&mut start, end), end])
    };
    (0..parts).map(part).collect()
}

/// Repeats `axis`, whole (`a b a b`) or element by element (`a a b b`).
pub(super) fn repeat(n: &mut Node, x: Value, axis: usize, times: Value, whole: bool) -> Result<Value> {
    if n[times].elements.as_deref() == Some(&[Dim::Fixed(1)]) {
        return Ok(x);
    }
    let (rank, new) = (n.rank(x)?, axis + usize::from(!whole));
    let single = |axis: usize| axis..axis + 1;
    let spaced = n.regroup(x, (0..new).map(single).chain(std::iter::once(0..0)).chain((new..rank).map(single)))?;
    let ones = n.sizes(vec![1usize; rank - new])?;
    let shape = n.apply(Op::Concat(0), &[times, ones])?;
    let repeated = n.apply(Op::Expand, &[spaced, shape])?;
    n.regroup(
        repeated,
        (0..axis).map(single).chain(std::iter::once(axis..axis + 2)).chain((axis + 2..=rank).map(single)),
    )
}

pub(super) fn tile(n: &mut Node) -> Results {
    let (mut x, repeats) = (n.input(0)?, n.input(1)?);
    if n[repeats].dtype != DType::I64 || n.length(repeats)? != n.rank(x)? {
        bail!("it needs one int64 repeat for each axis");
    }
    for axis in 0..n.rank(x)? {
        let times = n.element(repeats, axis)?;
        x = repeat(n, x, axis, times, true)?;
    }
    Ok(vec![x])
}
