//! Builds the codes that a quantized layer reads.

use anyhow::Result;
use qfuse_ir::fused::Form;
use qfuse_ir::window::{Convolution, Window};
use qfuse_ir::{Builder, Op, Tensor, Value, Values};

/// The window of a convolution that only picks pixels, as on a strided shortcut. It can be a plain layer on those
/// pixels, each with a scale of its own, and share their codes with the other plain layers that read the image.
pub(crate) fn picked_pixels(form: Form) -> Option<Window> {
    let Form::Convolution(Convolution { window, groups: 1 }) = form else { return None };
    window.0.iter().all(|slide| slide.size == 1 && slide.pads == [0, 0]).then_some(window)
}

fn pick(builder: &mut Builder, mut pixels: Value, window: Window) -> Result<Value> {
    let (start, end) = (builder.sizes([0i64])?, builder.sizes([i64::MAX])?);
    // Lines go first, since they are copied whole.
    let axes = 1..builder.rank(pixels)? - 1;
    for (slide, axis) in window.0[2 - axes.len()..].iter().zip(axes).filter(|(slide, _)| slide.stride > 1) {
        pixels = builder.apply(Op::Slice { axis, step: slide.stride as i64 }, &[pixels, start, end])?;
    }
    Ok(pixels)
}

/// Codes, scales and any zero points of the input of a layer that has these forms in float and quantized.
/// `factors` are the quantizer's smoothing, or its fixed scale.
pub(crate) fn activations(
    builder: &mut Builder,
    x: Value,
    [float, quantized]: [Form; 2],
    quantizer: Op,
    factors: Option<Tensor>,
) -> Result<Values> {
    let (origin, mut tokens) = (std::mem::take(&mut builder.origin), x);
    if let Form::Convolution(_) = quantized {
        // A window sums over several pixels, so a whole image is one token.
        let rank = builder.rank(x)?;
        tokens = builder.regroup(
            x,
            std::iter::once(0..1).chain(std::iter::repeat_n(0..0, rank - 2)).chain(std::iter::once(1..rank)),
        )?;
    }
    let factors = factors.map(|factors| builder.tensor(factors)).transpose()?;
    let fixed_scale = factors.filter(|_| matches!(quantizer, Op::Quantize(_)));
    let mut coded = builder.add(quantizer, &[Some(tokens)].into_iter().chain(factors.map(Some)).collect::<Vec<_>>())?;
    if let Some(window) = picked_pixels(float).filter(|_| quantized != float) {
        coded = coded.into_iter().map(|pixels| pick(builder, pixels, window)).collect::<Result<_>>()?;
    }
    coded.extend(fixed_scale);
    if tokens != x {
        let shape = builder.apply(Op::Shape, &[x])?;
        coded[0] = builder.apply(Op::Reshape, &[coded[0], shape])?;
    }
    builder.origin = origin;
    Ok(coded)
}
