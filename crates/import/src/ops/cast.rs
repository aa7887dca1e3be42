use super::Results;
use crate::node::Node;
use anyhow::{Context, Result, bail};
use qfuse_ir::{Binary, DType, Op, Unary, Value, e8m0};

/// NaN where `outside`, and `x` elsewhere.
fn undefined_where(n: &mut Node, outside: Value, x: Value) -> Result<Value> {
    let undefined = n.builder.scalar(n[x].dtype, f64::NAN)?;
    n.apply(Op::Where, &[outside, undefined, x])
}

/// Prepares `x` for the cast to e8m0, which by itself rounds up and saturates.
fn power_of_two(n: &mut Node, mut x: Value, mode: Option<&str>, saturate: bool) -> Result<Value> {
    x = n.cast(x, DType::F64)?;
    if !saturate {
        let (highest, lowest) = (n.scalar(DType::F64, e8m0::decode(254).into())?, e8m0::decode(0));
        let (above, below) = (n.binary(Binary::Less, highest, x)?, n.with_number(Binary::Less, x, lowest)?);
        let outside = n.binary(Binary::Or, above, below)?;
        x = undefined_where(n, outside, x)?;
    }
    let share_to_stay_up = match mode {
        None | Some("up") => return Ok(x),
        Some("nearest") => 0.75,
        Some("down") => 1.0,
        Some(other) => bail!("the round_mode '{other}' is unknown"),
    };
    let up = n.cast(x, DType::E8M0)?;
    let up = n.cast(up, DType::F64)?;
    let (bound, down) = (n.with_number(Binary::Mul, up, share_to_stay_up)?, n.with_number(Binary::Mul, up, 0.5)?);
    let goes_down = n.binary(Binary::Less, x, bound)?;
    n.apply(Op::Where, &[goes_down, down, up])
}

/// Prepares `x` for a cast to FP8, which by itself overflows.
fn saturated(n: &mut Node, x: Value, to: DType, largest: f32) -> Result<Value> {
    let wide = if n[x].dtype == DType::F64 { DType::F64 } else { DType::F32 };
    let mut x = n.cast(x, wide)?;
    if n.opset < 24 && matches!(to, DType::E4M3Fnuz | DType::E5M2Fnuz) {
        let size = n.unary(Unary::Abs, x)?;
        let infinite = n.with_number(Binary::Equal, size, f32::INFINITY)?;
        x = undefined_where(n, infinite, x)?;
    }
    x = n.with_number(Binary::Max, x, -largest)?;
    n.with_number(Binary::Min, x, largest)
}

pub(super) fn cast(n: &mut Node) -> Results {
    let (mut x, saturate, mode) = (n.input(0)?, n.flag("saturate", true)?, n.string("round_mode")?);
    let to = n.optional(1).map(|like| n[like].dtype).or(n.dtype("to")?).context("it names no type")?;
    if to == DType::E8M0 {
        x = power_of_two(n, x, mode.as_deref(), saturate)?;
    } else if let Some(format) = to.minifloat().filter(|_| saturate) {
        x = saturated(n, x, to, format.largest)?;
    }
    Ok(vec![n.cast(x, to)?])
}
