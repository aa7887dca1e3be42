use super::Results;
use crate::node::Node;
use anyhow::{Result, ensure};
use qfuse_ir::{Binary, DType, Op, Value};

/// The input, and its scale and zero point shaped to broadcast against it.
fn operands(n: &mut Node) -> Result<(Value, Value, Option<Value>)> {
    ensure!(n.int("block_size")?.is_none_or(|size| size == 0), "blocked scales are not supported");
    let (x, scale) = (n.input(0)?, n.input(1)?);
    let per_axis = n.shape(scale)?.iter().any(|size| !size.is(1));
    let trailing = if per_axis { n.rank(x)? - 1 - n.axis(x, 1)? } else { 0 };
    n.ignore(&["axis"]);
    let (scale, zero) = (n.cast(scale, DType::F32)?, n.optional(2));
    let mut shaped = |value: Value| {
        ensure!(n.rank(value)? <= 1, "a scale or zero point is a scalar or a vector");
        let runs = std::iter::once(0..n.rank(value)?).chain(std::iter::repeat_n(0..0, trailing));
        n.regroup(value, runs.filter(|_| per_axis))
    };
    Ok((x, shaped(scale)?, zero.map(shaped).transpose()?))
}

pub(super) fn quantize(n: &mut Node) -> Results {
    n.ignore(&["saturate"]);
    let scale_type = n[n.input(1)?].dtype;
    let precision = n.dtype("precision")?.unwrap_or(scale_type);
    let to = n.optional(2).map(|zero| n[zero].dtype).or(n.dtype("output_dtype")?).unwrap_or(DType::U8);
    let (mut x, mut scale, zero) = operands(n)?;
    if precision != DType::F32 {
        // The division itself is rounded to that type.
        let narrow = [n.cast(x, precision)?, n.cast(scale, precision)?];
        (x, scale) = (n.apply(Op::Binary(Binary::Div), &narrow)?, n.scalar(DType::F32, 1.0)?);
    }
    let x = n.cast(x, DType::F32)?;
    Ok(n.add(Op::Quantize(to), &[Some(x), Some(scale), zero])?.to_vec())
}

pub(super) fn dequantize(n: &mut Node) -> Results {
    let to = n.dtype("output_dtype")?.unwrap_or(n[n.input(1)?].dtype);
    let (codes, scale, zero) = operands(n)?;
    let values = n.add(Op::Dequantize, &[Some(codes), Some(scale), zero])?[0];
    Ok(vec![n.cast(values, to)?])
}
