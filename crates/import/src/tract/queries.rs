//! tract moves a slice of tokens back through a model as far as a softmax, which cuts an attention in two.
//! Moving it on to the queries makes the attention whole again.

use super::view::with_shape;
use anyhow::Result;
use itertools::Itertools;
use qfuse_ir::{Builder, Dim, Op, Value};
use std::ops::Range;

/// The operators between probabilities and queries are few, and longer chains may share their operands.
const DEEPEST: usize = 8;

pub(super) fn are_probabilities(builder: &Builder, x: Value) -> bool {
    let is_softmax = |x: &Value| builder[x.node].op == Op::Softmax;
    // A guard against undefined rows may follow the softmax.
    is_softmax(&x) || builder[x.node].op == Op::Where && builder.operands(x.node).iter().flatten().any(is_softmax)
}

/// Some rows of `x`, along its last axis but one, computed from those rows of its operands where that is possible.
pub(super) fn rows(builder: &mut Builder, x: Value, range: &Range<Dim>) -> Result<Value> {
    rows_within(builder, x, range, DEEPEST)
}

fn rows_within(builder: &mut Builder, x: Value, range: &Range<Dim>, depth: usize) -> Result<Value> {
    let (node, mut shape) = (builder[x.node].clone(), builder.shape(x)?.to_vec());
    let axis = shape.len() - 2;
    let mut operands = builder.operands(x.node).into_iter().flatten().collect_vec();
    let count = |operand: Value| builder[operand].shape.as_ref().and_then(|shape| shape.iter().nth_back(1));
    let has_rows = |index: &usize| count(operands[*index]).is_some_and(|count| !count.is(1));
    let cut = match node.op {
        Op::Matmul => vec![0],
        Op::Softmax | Op::Where | Op::Unary(_) | Op::Binary(_) => (0..operands.len()).filter(has_rows).collect(),
        _ => vec![],
    };
    let has_all_rows = |&index: &usize| count(operands[index]).is_some_and(|count| count.same(&shape[axis]));
    if depth == 0 || cut.is_empty() || !cut.iter().all(has_all_rows) {
        let operands = [x, builder.sizes([range.start.clone()])?, builder.sizes([range.end.clone()])?];
        let part = builder.apply(Op::Slice { axis, step: 1 }, &operands)?;
        shape[axis] = &range.end - &range.start;
        return with_shape(builder, part, shape);
    }
    for index in cut {
        operands[index] = rows_within(builder, operands[index], range, depth - 1)?;
    }
    builder.origin.absorb(&node.origin);
    builder.apply(node.op, &operands)
}
