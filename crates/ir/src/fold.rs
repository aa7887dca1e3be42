//! Folds shape arithmetic: operators on short vectors of symbolic sizes.

use crate::infer::slice_bounds;
use crate::types::MOST_TRACKED;
use crate::{Binary, DType, Dim, Op, Type, Unary};

/// The elements of a node's only result, where its operands' types give them all.
pub(crate) fn elements(op: &Op, operands: &[&Type], result: &Type) -> Option<Vec<Dim>> {
    let count = match result.fixed_shape()?[..] {
        [] => 1,
        [count] if count <= MOST_TRACKED => count,
        _ => return None,
    };
    if !matches!(result.dtype, DType::Bool | DType::I32 | DType::I64) {
        return None;
    }
    let all = |index: usize| operands[index].elements.as_deref();
    let spread = |index: usize, at: usize| all(index).and_then(|all| all.get(if all.len() == 1 { 0 } else { at }));
    let each = |element: &dyn Fn(usize) -> Option<Dim>| (0..count).map(element).collect::<Option<Vec<Dim>>>();
    let elements = match op {
        Op::Shape => operands[0].shape.as_ref()?.to_vec(),
        Op::Reshape | Op::Expand | Op::Cast(DType::I32 | DType::I64) => each(&|at| spread(0, at).cloned())?,
        Op::Concat(_) => (0..operands.len()).map(all).collect::<Option<Vec<_>>>()?.concat(),
        Op::Gather(_) => {
            let length = all(0)?.len() as i64;
            let position = |index: i64| usize::try_from(if index < 0 { index + length } else { index }).ok();
            each(&|at| all(0)?.get(position(spread(1, at)?.fixed()?)?).cloned())?
        }
        Op::Slice { step, .. } => {
            let first = slice_bounds(&all(0)?.len().into(), spread(1, 0)?, spread(2, 0)?, *step).0.fixed()?;
            each(&|at| all(0)?.get((first + at as i64 * step) as usize).cloned())?
        }
        Op::Where => each(&|at| spread(if spread(0, at)?.fixed()? != 0 { 1 } else { 2 }, at).cloned())?,
        Op::Unary(Unary::Neg) => each(&|at| Some(&Dim::Fixed(0) - spread(0, at)?))?,
        Op::Binary(op) => each(&|at| binary(*op, spread(0, at)?, spread(1, at)?))?,
        _ => return None,
    };
    // Unknown sizes stay in the list, so that their known neighbours can still be picked out.
    elements.iter().any(Dim::is_known).then_some(elements).or((count == 0).then(Vec::new))
}

fn binary(op: Binary, a: &Dim, b: &Dim) -> Option<Dim> {
    let both_sizes = a.never_negative() && b.never_negative();
    Some(match op {
        Binary::Add => a + b,
        Binary::Sub => a - b,
        Binary::Mul => a * b,
        Binary::Div => a.divided_by(b).or_else(|| Some(a.quotient(b.fixed().filter(|&b| both_sizes && b > 0)?)))?,
        Binary::Min if both_sizes => a.smaller(b),
        Binary::Max if both_sizes => &(a + b) - &a.smaller(b),
        Binary::Equal if a.same(b) => Dim::Fixed(1),
        Binary::Equal if a.differs(b) => Dim::Fixed(0),
        _ => return None,
    })
}
