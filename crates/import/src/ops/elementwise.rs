use super::{Results, positions::is_zero, same};
use crate::node::Node;
use crate::term::{Term, term};
use anyhow::{bail, ensure};
use qfuse_ir::{Binary, DType, Op, Unary, Value};

pub(super) fn unary(n: &mut Node, op: Unary) -> Results {
    same(n, Op::Unary(op))
}

/// A formula of the only input.
pub(super) fn formula(n: &mut Node, formula: impl FnOnce(Term) -> Term) -> Results {
    n.in_f32(|n| Ok(vec![formula(term(n.input(0)?)).build(n)?]))
}

/// Folds any number of inputs from the left.
pub(super) fn binary(n: &mut Node, op: Binary) -> Results {
    let first = n.input(0)?;
    Ok(vec![(1..n.inputs.len()).try_fold(first, |left, index| n.builder.maybe(op, left, n.inputs[index]))?])
}

pub(super) fn reversed(n: &mut Node, op: Binary) -> Results {
    n.inputs.reverse();
    same(n, Op::Binary(op))
}

/// A half-precision result that its own node computed in f32 is read before its rounding, which near 1 would lose
/// every digit of the logarithm. A `Cast` in the model does round.
pub(super) fn log(n: &mut Node) -> Results {
    let x = n.input(0)?;
    let is_unrounded = |wide: &Value| {
        n[x].dtype.is_half() && n[*wide].dtype == DType::F32 && n[wide.node].origin.nodes == n[x.node].origin.nodes
    };
    Ok(vec![term(n.before_cast(x).filter(is_unrounded).unwrap_or(x)).log().cast(n[x].dtype).build(n)?])
}

/// A guard that is known never to fire is dropped, since it would hide its operand from the rules.
pub(super) fn select(n: &mut Node) -> Results {
    let (y, otherwise) = (same(n, Op::Where)?[0], n.input(2)?);
    let never_holds = n.constant(n.input(0)?).is_some_and(|flags| flags.bytes().iter().all(|&flag| flag == 0));
    Ok(vec![if never_holds && n[y].same_shape(&n[otherwise]) { otherwise } else { y }])
}

pub(super) fn pow(n: &mut Node) -> Results {
    let (base, power) = (n.input(0)?, n.input(1)?);
    let dtype = n[base].dtype;
    let common = match dtype {
        _ if dtype == n[power].dtype => dtype,
        DType::F16 | DType::BF16 | DType::F32 => DType::F32,
        _ if dtype.is_float() || n[power].dtype.is_float() => DType::F64,
        _ => DType::I64,
    };
    let operands = [n.cast(base, common)?, n.cast(power, common)?];
    let result = n.apply(Op::Binary(Binary::Pow), &operands)?;
    Ok(vec![n.cast(result, dtype)?])
}

pub(super) fn clip(n: &mut Node) -> Results {
    let mut x = n.input(0)?;
    for (op, attribute, input) in [(Binary::Max, "min", 1), (Binary::Min, "max", 2)] {
        x = match n.float(attribute)? {
            Some(bound) => n.with_number(op, x, bound)?,
            None => n.builder.maybe(op, x, n.optional(input))?,
        };
    }
    Ok(vec![x])
}

pub(super) fn gelu(n: &mut Node) -> Results {
    match n.string("approximate")?.as_deref() {
        None | Some("none") => unary(n, Unary::Gelu),
        Some("tanh") => unary(n, Unary::GeluTanh),
        Some(other) => bail!("the approximation '{other}' is unknown"),
    }
}

pub(super) fn dropout(n: &mut Node) -> Results {
    n.ignore(&["ratio", "seed"]);
    ensure!(n.optional(2).is_none_or(|training| is_zero(n, training)), "training mode is not supported");
    let x = n.input(0)?;
    let (shape, kept) = (n.apply(Op::Shape, &[x])?, n.scalar(DType::Bool, 1.0)?);
    Ok([x].into_iter().chain(n.wants_output(1).then(|| n.apply(Op::Expand, &[kept, shape])).transpose()?).collect())
}
