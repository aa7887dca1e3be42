//! Signs, remainders and operations on bits.

use super::elementwise::binary;
use super::{Results, foreign};
use crate::node::Node;
use crate::term::{Term, term};
use anyhow::{Context, bail, ensure};
use qfuse_ir::{Binary, DType, Op, Tensor};
use tract_onnx::pb::AttributeProto;
use tract_onnx::pb::attribute_proto::AttributeType;

pub(super) fn mean(n: &mut Node) -> Results {
    Ok(vec![(term(binary(n, Binary::Add)?[0]) / n.inputs.len() as f64).build(n)?])
}

pub(super) fn xor(n: &mut Node) -> Results {
    Ok(vec![term(n.input(0)?).equals(n.input(1)?).inverted().build(n)?])
}

pub(super) fn sign(n: &mut Node) -> Results {
    let x = term(n.input(0)?);
    Ok(vec![x.above(0).select(1, x.below(0).select(-1, &x)).build(n)?])
}

pub(super) fn is_inf(n: &mut Node) -> Results {
    let (x, positive, negative) = (n.input(0)?, n.flag("detect_positive", true)?, n.flag("detect_negative", true)?);
    // Some narrow types have no infinity to compare with, and nothing equals NaN.
    let wide = term(x).cast(if n[x].dtype == DType::F64 { DType::F64 } else { DType::F32 });
    let reaches = |wanted: bool, end: f64| wide.equals(if wanted { end } else { f64::NAN });
    Ok(vec![(reaches(positive, f64::INFINITY) | reaches(negative, f64::NEG_INFINITY)).build(n)?])
}

pub(super) fn modulo(n: &mut Node) -> Results {
    let (a, b, truncates) = (n.input(0)?, term(n.input(1)?), n.flag("fmod", false)?);
    let is_float = n[a].dtype.is_float();
    let is_unsigned = n[a].dtype == DType::U64;
    let rest = if is_float || is_unsigned {
        // No formula in floats gives the remainder of a large quotient exactly, and uint64 has no arithmetic here.
        let fmod =
            AttributeProto { name: "fmod".into(), r#type: AttributeType::Int.into(), i: 1, ..Default::default() };
        term(foreign::translate(n, "Mod", vec![fmod])?[0])
    } else {
        term(a).remainder(&b)
    };
    if truncates || is_unsigned {
        return Ok(vec![rest.build(n)?]);
    }
    let floored = rest.below(0).equals(b.below(0)).select(&rest, &rest + &b);
    // A zero has the divisor's sign too.
    let zero = if is_float { b.max(-1).min(1) * 0.0 } else { term(0) };
    Ok(vec![rest.equals(0).select(zero, floored).build(n)?])
}

/// Multiplies or divides by a power of two, in 64 bits that wrap.
pub(super) fn bit_shift(n: &mut Node) -> Results {
    let (x, direction) = (n.input(0)?, n.string("direction")?);
    let dtype = n[x].dtype;
    ensure!(dtype.is_integer(), "it takes integers");
    let (x, places) = (term(x).cast(DType::I64), term(n.input(1)?).cast(DType::I64));
    let places = places.below(0).select(64, places.min(64));
    let powers = n.tensor(Tensor::vector((0..=64).map(|places| 1i64.unbounded_shl(places)).collect()))?;
    let mut power = |places: Term| {
        let places = places.build(n)?;
        n.apply(Op::Gather(0), &[powers, places]).map(term)
    };
    let y = match direction.as_deref() {
        Some("LEFT") => x * power(places)?,
        Some("RIGHT") => {
            let negative = x.below(0).cast(DType::I64);
            let signed = places.below(63).select((&x + &negative) / power(places.min(62))?, 0) - &negative;
            // The top bit of an unsigned number is no sign, so the ones that it brought in are carried out again.
            if dtype == DType::U64 { signed + negative * power(term(64) - places)? } else { signed }
        }
        _ => bail!("its direction must be LEFT or RIGHT"),
    };
    Ok(vec![y.cast(dtype).build(n)?])
}

pub(super) fn bit_cast(n: &mut Node) -> Results {
    let (x, to) = (n.input(0)?, n.dtype("to")?.context("it names no type")?);
    let from = n[x].dtype;
    let fills_its_bytes = |dtype: DType| !matches!(dtype, DType::U4 | DType::I4);
    ensure!(from.size() == to.size() && fills_its_bytes(from) == fills_its_bytes(to), "its types differ in width");
    if let Some(tensor) = n.constant(x).filter(|_| fills_its_bytes(to) && to != DType::Bool) {
        let tensor = Tensor::from_bytes(to, tensor.shape(), tensor.bytes().to_vec())?;
        return Ok(vec![n.made(tensor.count(), || Ok(tensor))?]);
    }
    let wraps = (from.is_integer() || from == DType::Bool) && to.is_integer() && fills_its_bytes(to);
    ensure!(from == to || wraps, "only constants and integers can be reinterpreted");
    Ok(vec![n.cast(x, to)?])
}
