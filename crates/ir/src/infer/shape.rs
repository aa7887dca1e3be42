//! The shapes of each operator's results. Sizes that cannot be proved to clash are accepted.

use super::fused::{attention, gated, heads, linear, lookup, norm, per_column, per_image};
use crate::fused::Ending;
use crate::{Dim, Op, Shape, show_shape};
use anyhow::{Context, Result, bail, ensure};
use smallvec::{SmallVec, smallvec};

pub type Shapes = SmallVec<[Shape; 6]>;

/// An operand of known rank.
#[derive(Clone, Copy)]
pub struct Known<'a> {
    pub shape: &'a [Dim],
    pub elements: Option<&'a [Dim]>,
}

pub(super) const ONE: Dim = Dim::Fixed(1);

pub fn broadcast(a: &[Dim], b: &[Dim]) -> Result<Shape> {
    let (long, short) = if a.len() >= b.len() { (a, b) } else { (b, a) };
    let mut shape: Shape = long.into();
    for (size, other) in shape.iter_mut().rev().zip(short.iter().rev()) {
        let clash = || format!("shapes {} and {} do not broadcast", show_shape(a), show_shape(b));
        *size = size.broadcast(other).with_context(clash)?;
    }
    Ok(shape)
}

pub(super) fn agree(a: &Dim, b: &Dim, what: &str) -> Result<Dim> {
    ensure!(a == b || !a.differs(b), "{what} differ: {a} and {b}");
    Ok(if b.fixed().is_some() || !a.is_known() { b } else { a }.clone())
}

pub(super) fn agree_all(a: &[Dim], b: &[Dim], what: &str) -> Result<()> {
    let fits = a.len() == b.len() && a.iter().zip(b).all(|(a, b)| a == b || !a.differs(b));
    ensure!(fits, "{what} has shape {}, not {}", show_shape(a), show_shape(b));
    Ok(())
}

/// Checks that `small` broadcasts to `large` without widening it.
pub(super) fn fits_within(small: &[Dim], large: &[Dim], what: &str) -> Result<()> {
    agree_all(&broadcast(small, large)?, large, what)
}

pub(super) fn split_last(shape: &[Dim]) -> Result<(&Dim, &[Dim])> {
    shape.split_last().context("an operand is a scalar, and must have an axis")
}

pub(super) fn split_matrix(shape: &[Dim]) -> Result<(&[Dim], &Dim, &Dim)> {
    let [batch @ .., rows, columns] = shape else { bail!("an operand of shape {} is no matrix", show_shape(shape)) };
    Ok((batch, rows, columns))
}

pub(super) fn joined<'a>(start: &'a [Dim], end: impl IntoIterator<Item = &'a Dim>) -> Shape {
    start.iter().chain(end).cloned().collect()
}

pub(super) fn matmul(a: &[Dim], b: &[Dim]) -> Result<Shape> {
    let ((a_batch, rows, a_depth), (b_batch, b_depth, columns)) = (split_matrix(a)?, split_matrix(b)?);
    agree(a_depth, b_depth, "the summed axes")?;
    Ok(joined(&broadcast(a_batch, b_batch)?, [rows, columns]))
}

pub(super) fn is_permutation(order: &[usize], rank: usize) -> bool {
    order.len() == rank && (0..rank).all(|axis| order.contains(&axis))
}

/// The first position and the length of a slice of an axis of `size`.
pub fn slice_bounds(size: &Dim, start: &Dim, end: &Dim, step: i64) -> (Dim, Dim) {
    if let (Some(size), Some(start), Some(end)) = (size.fixed(), start.fixed(), end.fixed()) {
        let clamped = |at: i64, low: i64, high: i64| if at < 0 { at + size } else { at }.max(low).min(high);
        let (start, end) = match step {
            1.. => (clamped(start, 0, size), clamped(end, 0, size)),
            _ => (clamped(start, 0, size - 1), clamped(end, -1, size - 1)),
        };
        let reach = ((end - start) * step.signum()).max(0).unsigned_abs();
        return (start.max(0).into(), (reach.div_ceil(step.unsigned_abs()) as i64).into());
    }
    let clamped = |at: &Dim| match at.fixed() {
        Some(far) if far >= i32::MAX.into() => size.clone(),
        Some(far) if far <= -i64::from(i32::MAX) => Dim::Fixed(0),
        Some(back @ ..0) => size - &size.smaller(&(-back).into()),
        _ if at.never_negative() => size.smaller(at),
        // Counting back by another size is left open: when that size is 0, it counts from the front.
        _ if (size + at).is(0) => Dim::Fixed(0),
        _ => Dim::Unknown,
    };
    let (start, end) = (clamped(start), clamped(end));
    let length = if step == 1 { &end - &start.smaller(&end) } else { Dim::Unknown };
    (start, length)
}

/// The elements of a shape operand. `None` if not even their number is known.
fn sizes_in(operand: Known) -> Result<Option<Shape>> {
    let [length] = operand.shape else { bail!("a shape operand has rank 1") };
    let unknown = || length.size().map(|length| smallvec![Dim::Unknown; length.min(crate::types::MOST_TRACKED + 1)]);
    Ok(operand.elements.map(Shape::from).or_else(unknown))
}

fn number_in(operand: Known) -> Result<Dim> {
    agree(&Dim::product(operand.shape), &ONE, "a scalar operand's size and 1")?;
    Ok(operand.elements.and_then(<[Dim]>::first).cloned().unwrap_or(Dim::Unknown))
}

fn reshape(from: &[Dim], target: &[Dim]) -> Result<Shape> {
    let clash = || format!("cannot reshape {} to {}", show_shape(from), show_shape(target));
    let (total, mut shape) = (Dim::product(from), Shape::from(target));
    if let Some(open) = target.iter().position(|size| size.is(-1)) {
        shape[open] = ONE;
        let rest = Dim::product(&shape);
        let quotient = total.divided_by(&rest);
        ensure!(quotient.is_some() || total.fixed().zip(rest.fixed()).is_none(), clash());
        shape[open] = quotient.unwrap_or(Dim::Unknown);
    }
    let size = Dim::product(&shape);
    let overflows = !size.is_known() && shape.iter().all(|size| size.fixed().is_some());
    ensure!(!overflows && !total.differs(&size), clash());
    as_shape(shape).with_context(clash)
}

fn as_shape(mut sizes: Shape) -> Result<Shape> {
    ensure!(sizes.iter().all(|size| size.fixed().is_none_or(|size| size >= 0)), "a size is negative");
    sizes.iter_mut().filter(|size| !size.never_negative()).for_each(|size| *size = Dim::Unknown);
    Ok(sizes)
}

fn range_length(start: &Dim, limit: &Dim, delta: &Dim) -> Result<Dim> {
    let reach = limit - start;
    Ok(match (reach.fixed(), delta.fixed()) {
        (_, Some(0)) => bail!("its delta is 0"),
        (Some(reach), Some(delta)) if reach.signum() != delta.signum() => Dim::Fixed(0),
        (Some(reach), Some(delta)) => (reach.unsigned_abs().div_ceil(delta.unsigned_abs()) as usize).into(),
        (_, Some(1)) if reach.never_negative() => reach,
        _ => Dim::Unknown,
    })
}

/// The shapes of a node's results, or `None` if their ranks depend on data. Not for sources and nodes that size themselves.
/// The operands must have passed the check of their element types.
pub fn shapes(op: &Op, operands: &[Option<Known>]) -> Result<Option<Shapes>> {
    let at = |index: usize| operands[index].context("an operand is missing");
    let x = at(0)?.shape;
    let size_of =
        |shape: &[Dim], axis: usize| shape.get(axis).cloned().with_context(|| format!("it has no axis {axis}"));
    let terms = || operands[..3].iter().flatten().map(|term| Ok(term.shape.into()));
    let shape = match op {
        Op::Input(_) | Op::Constant(_) | Op::Sizes(_) | Op::If(_) | Op::Loop { .. } | Op::Foreign(_) => {
            bail!("its shape is its own")
        }
        Op::Shape => smallvec![x.len().into()],
        Op::Range => smallvec![range_length(&number_in(at(0)?)?, &number_in(at(1)?)?, &number_in(at(2)?)?)?],
        Op::Cast(_) | Op::Unary(_) | Op::Binary(_) | Op::Where | Op::Chain(_) => {
            operands.iter().flatten().try_fold(Shape::new(), |shape, operand| broadcast(&shape, operand.shape))?
        }
        Op::Quantize(_) | Op::Dequantize => {
            operands.iter().flatten().try_for_each(|operand| fits_within(operand.shape, x, "the scaled tensor"))?;
            x.into()
        }
        Op::Reshape | Op::Expand => match sizes_in(at(1)?)? {
            Some(target) if *op == Op::Reshape => reshape(x, &target)?,
            Some(target) => broadcast(x, &as_shape(target)?)?,
            None => return Ok(None),
        },
        Op::Transpose(order) => {
            ensure!(is_permutation(order, x.len()), "{order:?} is no order of {} axes", x.len());
            order.iter().map(|&axis| x[axis].clone()).collect()
        }
        Op::Slice { axis, step } => {
            ensure!(*step != 0, "its step is 0");
            let (_, length) = slice_bounds(&size_of(x, *axis)?, &number_in(at(1)?)?, &number_in(at(2)?)?, *step);
            joined(&x[..*axis], std::iter::once(&length).chain(&x[axis + 1..]))
        }
        Op::Concat(axis) => {
            let mut shape = Shape::from(x);
            for part in operands.iter().flatten().skip(1) {
                ensure!(part.shape.len() == x.len(), "its operands differ in rank");
                for (index, (size, other)) in shape.iter_mut().zip(part.shape).enumerate() {
                    *size = if index == *axis { &*size + other } else { agree(size, other, "sizes off the axis")? };
                }
            }
            size_of(x, *axis).and(Ok(shape))?
        }
        Op::Gather(axis) => {
            size_of(x, *axis)?;
            joined(&x[..*axis], at(1)?.shape.iter().chain(&x[axis + 1..]))
        }
        Op::Reduce { axes, .. } => {
            ensure!(axes.start <= axes.end && axes.end <= x.len(), "it has no axes {axes:?}");
            x.iter().enumerate().map(|(axis, size)| if axes.contains(&axis) { ONE } else { size.clone() }).collect()
        }
        Op::Softmax => split_last(x).map(|_| x.into())?,
        Op::Normalize { .. } => norm([Ok(x.into())].into_iter(), operands[1], operands[2])?,
        Op::Matmul => matmul(x, at(1)?.shape)?,
        Op::MatmulInteger => {
            let (b, shape) = (at(1)?.shape, matmul(x, at(1)?.shape)?);
            let (b_batch, _, columns) = split_matrix(b)?;
            let lines = [joined(split_last(x)?.1, [&ONE]), joined(b_batch, [&ONE, columns])];
            for (zero, lines) in operands[2..].iter().zip(&lines) {
                zero.map_or(Ok(()), |zero| fits_within(zero.shape, lines, "a zero point"))?;
            }
            shape
        }
        Op::DynamicQuantize => return Ok(Some(smallvec![x.into(), Shape::new(), Shape::new()])),
        Op::QuantizeFp8 => return Ok(Some(smallvec![x.into(), joined(split_last(x)?.1, [&ONE])])),
        Op::QuantizeTokens | Op::QuantizeRotated | Op::QuantizeSymmetric => {
            let (width, tokens) = split_last(x)?;
            per_column(operands[1], width, "the smoothing")?;
            let has_whole_blocks = width.size().is_none_or(|width| width.is_multiple_of(crate::ROTATION_BLOCK));
            ensure!(has_whole_blocks || *op != Op::QuantizeRotated, "its rows are not whole blocks");
            let mut results: Shapes = smallvec![x.into(), joined(tokens, [&ONE])];
            results.extend((*op != Op::QuantizeSymmetric).then(|| results[1].clone()));
            return Ok(Some(results));
        }
        Op::Lookup => lookup(operands)?,
        Op::Convolve(how) => {
            let (weights, shape) = (at(1)?.shape, how.over(x, at(1)?.shape)?);
            for (zero, lines) in operands[2..].iter().zip([&per_image(x)[..], &weights[1..]]) {
                zero.map_or(Ok(()), |zero| fits_within(zero.shape, lines, "a zero point"))?;
            }
            shape
        }
        Op::Pool { window, .. } => window.over(x)?,
        Op::Linear(how) => linear(how.form, x, at(1)?.shape, operands)?,
        Op::Heads(view) => heads(view, x, operands)?,
        Op::Norm(how) => gated(how, norm(terms(), operands[3], operands[4])?)?,
        Op::TwinNorm(_) => {
            let sum = norm(terms(), None, None)?;
            let (width, tokens) = split_last(&sum)?;
            operands[3..].iter().try_for_each(|&operand| per_column(operand, width, "a weight, shift or smoothing"))?;
            let scales = joined(tokens, [&ONE]);
            return Ok(Some(smallvec![sum.clone(), sum.clone(), scales.clone(), sum, scales]));
        }
        Op::Embed(how) => {
            let terms = operands[..12].chunks(4).filter(|term| term[0].is_some()).map(lookup);
            gated(how, norm(terms, operands[12], operands[13])?)?
        }
        Op::Attention(how) => attention(how, [x, at(1)?.shape, at(2)?.shape], operands[3], &operands[4..8])?,
    };
    let mut results: Shapes = smallvec![shape.clone()];
    if matches!(op, Op::Norm(_) | Op::Embed(_)) {
        results.extend([shape.clone(), shape.clone()]);
    }
    if let Some(ending) = op.ending() {
        let plain = ending.op();
        let extra = &operands[operands.len() + 1 - plain.arity().unwrap_or(1)..];
        let is_one_number = |operand: &Known| operand.shape.iter().all(|size| size.is(1));
        ensure!(
            !matches!(ending, Ending::Static(_)) || extra.iter().flatten().all(is_one_number),
            "an ending has one scale"
        );
        let value = Some(Known { shape: &shape, elements: None });
        let operands: SmallVec<[_; 3]> = std::iter::once(value).chain(extra.iter().copied()).collect();
        results.extend(shapes(&plain, &operands)?.into_iter().flatten());
    }
    Ok(Some(results))
}
