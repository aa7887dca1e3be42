//! Gives arrays the element types that a model takes.

use anyhow::{Context, Result, ensure};
use qfuse_ir::{Cause, DType, Element, Feed, Port, Tensor, TensorView, with_element};

/// Each element as an integer, if it is one.
fn integers(tensor: &Tensor) -> Vec<Option<i128>> {
    match tensor.values::<u64>() {
        Some(values) => values.iter().map(|&value| Some(value.into())).collect(),
        None if tensor.dtype().is_float() => {
            tensor.to_f64().into_iter().map(|value| (value.fract() == 0.0).then_some(value as i128)).collect()
        }
        None => tensor.to_i64().into_iter().map(|value| Some(value.into())).collect(),
    }
}

/// Floats are rounded. A value that overflows, or that an integer type does not hold exactly, is refused.
pub fn convert(view: TensorView, to: DType) -> Result<Tensor> {
    let from = view.to_tensor();
    if view.dtype == to {
        return Ok(from);
    }
    let (converted, misfit) = if to.is_float() {
        let values = from.to_f64();
        let converted =
            with_element!(to, |T| Tensor::new(view.shape, values.iter().map(|&value| T::from_f64(value)).collect()));
        let overflow = values.iter().zip(converted.to_f64()).position(|(old, new)| old.is_finite() && !new.is_finite());
        (converted, overflow.map(|position| (position, format!("{:e}", values[position]))))
    } else {
        let values = integers(&from);
        let bits = || values.iter().map(|value| value.unwrap_or(0) as i64);
        let converted = with_element!(to, |T| Tensor::new(view.shape, bits().map(T::from_i64).collect()));
        let changed = values.iter().zip(integers(&converted)).position(|(old, new)| *old != new);
        let show = |at: usize| values[at].map_or_else(|| from.to_f64()[at].to_string(), |value| value.to_string());
        (converted, changed.map(|position| (position, show(position))))
    };
    let (position, value) = misfit.clone().unwrap_or_default();
    ensure!(misfit.is_none(), "{value}, at position {position}, does not fit {}", to.onnx_name());
    Ok(converted)
}

/// The array in the type of its input, if that is another width of the same kind of number. Whatever else is wrong with
/// it is left for the session to refuse.
pub fn conformed(ports: &[Port], name: &str, view: TensorView) -> Result<Option<Tensor>> {
    let declared = ports.iter().find(|port| port.name == name).map(|port| port.ty.dtype);
    let to = declared.filter(|&to| to != view.dtype && to.is_float() == view.dtype.is_float());
    let converted = to.map(|to| convert(view, to)).transpose().with_context(|| format!("input '{name}'"));
    converted.map_err(|error| Cause::Input(name.into()).tag(error))
}

/// Converts int32 for int64, float64 for float32 and the like.
pub fn conform(ports: &[Port], feed: Feed) -> Result<Feed> {
    let one = |(name, tensor): (String, Tensor)| {
        Ok((name.clone(), conformed(ports, &name, tensor.view())?.unwrap_or(tensor)))
    };
    feed.into_iter().map(one).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn outcome<T: Element>(values: Vec<T>, to: DType) -> Result<Vec<f64>, String> {
        convert(Tensor::vector(values).view(), to).map(|tensor| tensor.to_f64()).map_err(|error| error.to_string())
    }

    #[test]
    fn values_are_kept_or_refused() {
        assert_eq!(outcome(vec![-3i32, 7], DType::I64), Ok(vec![-3.0, 7.0]));
        assert_eq!(outcome(vec![0.1f64, f64::INFINITY], DType::F32), Ok(vec![0.1f32.into(), f64::INFINITY]));
        for (got, value) in [
            (outcome(vec![0, 1i64 << 31], DType::I32), "2147483648"),
            (outcome(vec![0, u64::MAX], DType::I64), "18446744073709551615"),
            (outcome(vec![0, -1i64], DType::U64), "-1"),
            (outcome(vec![1, 2u8], DType::Bool), "2"),
            (outcome(vec![1.0, 1.5f32], DType::I64), "1.5"),
            (outcome(vec![1.0, f32::NAN], DType::I64), "NaN"),
            (outcome(vec![1.0, 1e39f64], DType::F32), "1e39"),
        ] {
            assert!(got.clone().unwrap_err().starts_with(&format!("{value}, at position 1,")), "{got:?}");
        }
    }
}
