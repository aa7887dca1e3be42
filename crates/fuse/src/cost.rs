//! What a term costs by itself, in bytes of memory traffic or the work that takes as long.

use crate::language::{EGraph, Fact, Head, Term, decode};
use qfuse_ir::fused::Form;
use qfuse_ir::{DType, Op, Products, Type};

/// What a size counts as when only a call knows it.
const TYPICAL_SIZE: i64 = 64;
const LAUNCH: f64 = 4096.0;
/// A step that touches no tensor. It is not free, so that rules which remove one win.
const BOOKKEEPING: f64 = 16.0;
const FLOAT_PRODUCT: f64 = 0.5;
const INTEGER_PRODUCT: f64 = FLOAT_PRODUCT / 4.0;

fn sizes(ty: &Type) -> Vec<f64> {
    let Some(shape) = &ty.shape else { return vec![TYPICAL_SIZE as f64; 2] };
    shape.iter().map(|size| size.evaluate(&|_| Some(TYPICAL_SIZE)).unwrap_or(TYPICAL_SIZE).max(1) as f64).collect()
}

fn count(ty: &Type) -> f64 {
    sizes(ty).iter().product()
}

fn bytes(ty: &Type) -> f64 {
    count(ty) * ty.dtype.size() as f64
}

fn width(ty: &Type) -> f64 {
    sizes(ty).pop().unwrap_or(1.0)
}

fn is_blocked(op: &Op) -> bool {
    matches!(op, Op::Linear(how) if how.form == Form::Blocks)
}

fn kernel(op: &Op, operands: &[Option<&Type>], result: &Type) -> f64 {
    let all_read: f64 = operands.iter().flatten().map(|ty| bytes(ty)).sum();
    let rows_read = |table: &Type| count(result) * table.dtype.size() as f64;
    let Some(&Some(first)) = operands.first() else { return all_read };
    match op {
        Op::Gather(_) | Op::Slice { .. } => rows_read(first),
        // Slightly less than a gather, so that the quantizer meets tables in one form.
        Op::Lookup => rows_read(first) - 1.0,
        Op::Embed(_) => {
            let term = |term: &[Option<&Type>]| match *term {
                [Some(table), Some(indices), ..] => count(indices) * width(table) * table.dtype.size() as f64,
                _ => term[0].map_or(0.0, bytes),
            };
            operands[..12].chunks(4).map(term).sum()
        }
        Op::Heads(_) => bytes(result) - 1.0,
        Op::Matmul | Op::MatmulInteger | Op::Convolve(_) | Op::Linear(_) => {
            let each = if first.dtype == DType::F32 { FLOAT_PRODUCT } else { INTEGER_PRODUCT };
            // A linear layer beats the bare product, and a residual is better added by a norm that reads the sum anyway.
            let preference = if let Op::Linear(_) = op { operands[3].map_or(-1.0, |_| BOOKKEEPING) } else { 0.0 };
            let depth = operands[1].map_or(1.0, |weights| {
                if sizes(weights).len() == 2 || is_blocked(op) { count(weights) / width(result) } else { width(first) }
            });
            // Counted twice, so that even a tiny product is never computed again to save a pass.
            LAUNCH + all_read + count(result) * depth * each + preference
        }
        Op::Attention(how) => {
            let viewed = |index: usize| {
                let source = operands[index].map(sizes).unwrap_or_default();
                how.views[index].arrange(&source, |heads| [heads.count as f64, heads.width as f64])
            };
            let each = if how.products == Products::Float { FLOAT_PRODUCT } else { INTEGER_PRODUCT };
            let [queries, keys, values] = [0, 1, 2].map(|index| viewed(index).iter().product::<f64>());
            let products = (queries + count(result)) * viewed(1).last().unwrap_or(&1.0);
            4.0 * (queries + keys + values) + operands[3].map_or(0.0, bytes) + products * each
        }
        Op::Chain(steps) => all_read + BOOKKEEPING + count(result) * steps.len() as f64,
        Op::Unary(_) | Op::Binary(_) => all_read + count(result),
        // Never worth it for its own sake.
        Op::Norm(_) if operands[1].is_none() => all_read + 1.0,
        _ => all_read,
    }
}

pub(crate) fn of(egraph: &EGraph, fact: &Fact, term: &Term) -> u64 {
    let cost = match (term.head, decode(egraph, term)) {
        (Head::Apply(_) | Head::Get(_), _) if term.children.iter().all(|&child| egraph[child].data.constant) => 1.0,
        // A tuple's results are written only if they are read.
        (Head::Get(_), _) => bytes(&fact.types[0]),
        (Head::Apply(_), Some((op, operands))) if op.is_kernel() => {
            let operands: Vec<_> = operands.iter().map(|&id| egraph[id].data.types.first()).collect();
            LAUNCH
                + kernel(op, &operands, &fact.types[0])
                + if let [only] = &fact.types[..] { bytes(only) } else { 0.0 }
        }
        (Head::Apply(_), _) => BOOKKEEPING,
        _ => 0.0,
    };
    cost as u64
}
