use super::Results;
use super::indexing::pick;
use super::positions::along;
use super::shape::without_axes;
use crate::node::Node;
use anyhow::{Result, ensure};
use qfuse_ir::{Binary, Op, Value};

/// NumPy's product, in which a vector is a matrix whose added axis is dropped again.
fn product(n: &mut Node, op: Op, [mut a, mut b]: [Value; 2], zeros: [Option<Value>; 2]) -> Result<Value> {
    let is_vector = |x: Value| n[x].shape.as_ref().is_some_and(|shape| shape.len() == 1);
    let (a_is_vector, b_is_vector) = (is_vector(a), is_vector(b));
    if a_is_vector {
        a = n.regroup(a, [0..0, 0..1])?;
    }
    if b_is_vector {
        b = n.regroup(b, [0..1, 0..0])?;
    }
    let operands = [Some(a), Some(b), zeros[0], zeros[1]];
    let y = n.add(op.clone(), &operands[..op.arity().unwrap_or(2)])?[0];
    if !a_is_vector && !b_is_vector {
        return Ok(y);
    }
    let rank = n.rank(y)?;
    let added: Vec<usize> =
        [a_is_vector.then_some(rank - 2), b_is_vector.then_some(rank - 1)].into_iter().flatten().collect();
    without_axes(n, y, &added)
}

pub(super) fn matmul(n: &mut Node, op: Op) -> Results {
    let mut zeros = [n.optional(2), n.optional(3)];
    // A vector of the left operand's zero points runs down its rows.
    if let Some(zero) = zeros[0].filter(|&zero| n.rank(zero).is_ok_and(|rank| rank == 1)) {
        zeros[0] = Some(n.regroup(zero, [0..1, 0..0])?);
    }
    Ok(vec![product(n, op, [n.input(0)?, n.input(1)?], zeros)?])
}

pub(super) fn scaled(n: &mut Node, x: Value, factor: f32) -> Result<Value> {
    if factor == 1.0 { Ok(x) } else { n.with_number(Binary::Mul, x, factor) }
}

pub(super) fn gemm(n: &mut Node) -> Results {
    let mut operands = [n.input(0)?, n.input(1)?];
    ensure!(n.rank(operands[1])? == 2, "B must have rank 2");
    for (operand, attribute) in operands.iter_mut().zip(["transA", "transB"]) {
        if n.flag(attribute, false)? && n.rank(*operand)? > 1 {
            *operand = n.swap_axes(*operand, 2, 1)?;
        }
    }
    let (alpha, beta) = (n.float("alpha")?.unwrap_or(1.0), n.float("beta")?.unwrap_or(1.0));
    let y = product(n, Op::Matmul, operands, [None; 2])?;
    let y = scaled(n, y, alpha)?;
    let addend = n.optional(2).filter(|_| beta != 0.0).map(|c| scaled(n, c, beta)).transpose()?;
    Ok(vec![n.maybe(Binary::Add, y, addend)?])
}

/// Multiplies by every group's matrix, and keeps the chosen products.
pub(super) fn grouped_matmul(n: &mut Node) -> Results {
    let (x, mut weights, choices) = (n.input(0)?, n.input(1)?, n.input(2)?);
    ensure!([n.rank(x)?, n.rank(weights)?, n.rank(choices)?] == [2, 3, 2], "its inputs must have ranks 2, 3 and 2");
    if n.flag("transB", false)? {
        weights = n.swap_axes(weights, 2, 1)?;
    }
    let (products, bias) = (n.apply(Op::Matmul, &[x, weights])?, n.optional(3));
    let bias = bias.map(|bias| n.regroup(bias, [0..1, 0..0, 1..2])).transpose()?;
    let (sums, tokens) = (n.maybe(Binary::Add, products, bias)?, along(n, x, 0)?);
    Ok(vec![pick(n, sums, &[choices, tokens])?])
}
