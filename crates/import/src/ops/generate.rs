//! Operators that compute with positions: ranges, triangles, one-hot codes and windows.

use super::positions::{along, count_to, upright, with_axis};
use super::{Results, same};
use crate::node::{Node, resolve};
use crate::term::{Term, term};
use anyhow::{Result, ensure};
use qfuse_ir::{DType, Op, Tensor, Unary, Value};

/// The integer that a float is known to be, so that a range up to a size keeps a symbolic length.
fn whole(n: &mut Node, x: Value) -> Result<Option<Value>> {
    if let Some(&[number]) = n.constant(x).map(Tensor::to_f64).as_deref() {
        let is_whole = number.fract() == 0.0 && number.abs() < f64::from(i32::MAX);
        return is_whole.then(|| n.scalar(DType::I64, number)).transpose();
    }
    Ok(n.before_cast(x).filter(|&source| n[source].dtype == DType::I64 && n[source].elements.is_some()))
}

pub(super) fn range(n: &mut Node) -> Results {
    let (operands, stash) = ([n.input(0)?, n.input(1)?, n.input(2)?], n.dtype("stash_type")?);
    let dtype = n[operands[0]].dtype;
    if !dtype.is_float() {
        return same(n, Op::Range);
    }
    if let [Some(start), Some(limit), Some(delta)] =
        [whole(n, operands[0])?, whole(n, operands[1])?, whole(n, operands[2])?]
    {
        let integers = n.apply(Op::Range, &[start, limit, delta])?;
        return Ok(vec![n.cast(integers, dtype)?]);
    }
    let wide = if dtype.is_half() { stash.unwrap_or(DType::F32) } else { dtype };
    let [start, limit, delta] = operands.map(|operand| term(operand).cast(wide));
    let count = ((limit - &start) / &delta).unary(Unary::Ceil).cast(DType::I64).build(n)?;
    Ok(vec![(term(count_to(n, count)?).cast(wide) * delta + start).cast(dtype).build(n)?])
}

/// The diagonal on which each element of the last two axes lies. Those above the main one are positive.
fn diagonals(n: &mut Node, x: Value) -> Result<Term> {
    let rank = n.rank(x)?;
    ensure!(rank >= 2, "its input has no two axes");
    Ok(term(along(n, x, rank - 1)?) - along(n, x, rank - 2)?)
}

pub(super) fn trilu(n: &mut Node) -> Results {
    let x = n.input(0)?;
    let (diagonals, edge) = (diagonals(n, x)?, n.optional(1).map_or(term(0), term));
    let kept = if n.flag("upper", true)? { edge.at_most(diagonals) } else { diagonals.at_most(edge) };
    Ok(vec![kept.select(x, 0).build(n)?])
}

pub(super) fn eye_like(n: &mut Node) -> Results {
    let x = n.input(0)?;
    ensure!(n.rank(x)? == 2, "its input must have rank 2");
    let (dtype, diagonal) = (n.dtype("dtype")?.unwrap_or(n[x].dtype), n.int("k")?.unwrap_or(0));
    Ok(vec![diagonals(n, x)?.equals(diagonal as f64).cast(dtype).build(n)?])
}

pub(super) fn one_hot(n: &mut Node) -> Results {
    let (indices, depth, values) = (n.input(0)?, n.input(1)?, n.input(2)?);
    let (rank, depth) = (n.rank(indices)?, n.cast(depth, DType::I64)?);
    let axis = resolve(n.int("axis")?.unwrap_or(-1), rank + 1)?;
    let mut indices = term(with_axis(n, indices, axis)?).cast(DType::I64);
    if n.opset >= 11 {
        indices = indices.below(0).select(&indices + depth, &indices);
    }
    let classes = count_to(n, depth)?;
    let is_hot = indices.equals(upright(n, classes, rank - axis)?);
    Ok(vec![is_hot.select(n.element(values, 1)?, n.element(values, 0)?).build(n)?])
}

/// A sum of cosines, whose weights are given from the constant one upwards.
pub(super) fn window(n: &mut Node, weights: &[f64]) -> Results {
    let (length, dtype) = (n.input(0)?, n.dtype("output_datatype")?.unwrap_or(DType::F32));
    let length = n.cast(length, DType::I64)?;
    let period = (term(length) - i32::from(!n.flag("periodic", true)?)).cast(DType::F64);
    let angle = term(count_to(n, length)?).cast(DType::F64) * std::f64::consts::TAU / period;
    let waves = (1..).zip(&weights[1..]).map(|(turns, &weight)| (&angle * turns).unary(Unary::Cos) * weight);
    Ok(vec![waves.fold(term(weights[0]), |sum, wave| sum + wave).cast(dtype).build(n)?])
}

pub(super) fn hamming_window(n: &mut Node) -> Results {
    let (alpha, beta) = if n.opset < 29 { (25.0 / 46.0, 21.0 / 46.0) } else { (0.54, 0.46) };
    let weights = [n.float("alpha")?.unwrap_or(alpha), -n.float("beta")?.unwrap_or(beta)];
    window(n, &weights.map(f64::from))
}
