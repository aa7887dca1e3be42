use super::{Results, same};
use crate::node::Node;
use anyhow::{bail, ensure};
use qfuse_ir::{Binary, DType, Dim, Op, Unary, Value};

pub(super) fn unary(n: &mut Node, op: Unary) -> Results {
    same(n, Op::Unary(op))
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
    let is_off = |training: Value| n[training].elements.as_deref() == Some(&[Dim::Fixed(0)]);
    ensure!(n.optional(2).is_none_or(is_off), "training mode is not supported");
    let x = n.input(0)?;
    let (shape, kept) = (n.apply(Op::Shape, &[x])?, n.scalar(DType::Bool, 1.0)?);
    Ok([x].into_iter().chain(n.wants_output(1).then(|| n.apply(Op::Expand, &[kept, shape])).transpose()?).collect())
}
