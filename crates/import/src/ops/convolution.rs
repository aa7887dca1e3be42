//! Convolution, pooling and batch normalization.

use super::quantization::Coded;
use super::{Results, Translation};
use crate::node::Node;
use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use qfuse_ir::window::{Convolution, Pooling, Slide, Window};
use qfuse_ir::{Binary, DType, Op, Reduction, Tensor, Unary, Value};

pub(super) const OPERATORS: &[(&str, Translation)] = &[
    ("AveragePool", |n| n.in_f32(|n| pool(n, Pooling::Mean))),
    ("BatchNormalization", |n| n.in_f32(batch_normalization)),
    ("Conv", |n| n.in_f32(conv)),
    ("ConvInteger", conv_integer),
    ("GlobalAveragePool", |n| n.in_f32(global_average_pool)),
    ("MaxPool", |n| n.in_f32(|n| pool(n, Pooling::Max))),
    ("QLinearConv", quantized_conv),
];

fn sizes(n: &mut Node, name: &str, default: Vec<usize>) -> Result<Vec<usize>> {
    let Some(given) = n.ints(name)? else { return Ok(default) };
    ensure!(given.len() == default.len(), "its {name} has {} entries, not {}", given.len(), default.len());
    given.into_iter().map(usize::try_from).try_collect().with_context(|| format!("its {name} has a negative entry"))
}

/// The window that the attributes describe over `image`, which has its channels first.
fn window(n: &mut Node, image: Value, kernel: Vec<usize>) -> Result<Window> {
    let (shape, axes) = (n.shape(image)?, kernel.len());
    ensure!((1..=2).contains(&axes) && shape.len() == axes + 2, "only one or two axes to slide along are native");
    let (size, pads) = (sizes(n, "kernel_shape", kernel)?, sizes(n, "pads", vec![0; 2 * axes])?);
    let (strides, dilations) = (sizes(n, "strides", vec![1; axes])?, sizes(n, "dilations", vec![1; axes])?);
    let (automatic, rounds_up) = (n.string("auto_pad")?, n.flag("ceil_mode", false)?);
    let mut window = Window([Slide::NONE; 2]);
    for (axis, slide) in window.0[2 - axes..].iter_mut().enumerate() {
        *slide = Slide {
            size: size[axis],
            stride: strides[axis],
            dilation: dilations[axis],
            pads: [pads[axis], pads[axis + axes]],
        }
        .check()?;
        let (extent, stride) = (slide.extent(), slide.stride);
        let length = || {
            if stride == 1 {
                Ok(extent)
            } else {
                shape[axis + 2].size().context("its padding needs an input of fixed size")
            }
        };
        match automatic.as_deref() {
            None | Some("NOTSET") if rounds_up && stride > 1 => {
                // One more window, unless it would start beyond the image.
                let (start, room) =
                    (length()? + slide.pads[0], (length()? + slide.pads[0] + slide.pads[1]).saturating_sub(extent));
                slide.pads[1] +=
                    if room.next_multiple_of(stride) < start { room.next_multiple_of(stride) - room } else { 0 };
            }
            None | Some("NOTSET") => {}
            Some("VALID") if !rounds_up => slide.pads = [0, 0],
            Some(side @ ("SAME_UPPER" | "SAME_LOWER")) => {
                let total = (length()?.saturating_sub(1) / stride * stride + extent).saturating_sub(length()?);
                let before = if side == "SAME_UPPER" { total / 2 } else { total.div_ceil(2) };
                slide.pads = [before, total - before];
            }
            Some(other) => bail!("auto_pad '{other}' is not supported here"),
        }
    }
    Ok(window)
}

/// Joins every `bundle` groups into one whose weights are `nothing` between channels of different groups.
/// `weights` is `[taps, inputs of a group, outputs]`, and `nothing` has one element or one for each output.
fn bundled(n: &mut Node, weights: Value, nothing: Value, bundle: usize, group_outputs: usize) -> Result<Value> {
    let outputs = n.shape(weights)?[2].size().context("its weights must have a fixed shape")?;
    let owns = (0..bundle)
        .cartesian_product(0..outputs)
        .map(|(group, output)| u8::from(output / group_outputs % bundle == group));
    let owns = || Tensor::from_bytes(DType::Bool, &[bundle, 1, outputs], owns.collect());
    let owns = n.made(bundle.saturating_mul(outputs), owns)?;
    let spaced = n.regroup(weights, [0..1, 0..0, 1..2, 2..3])?;
    n.apply(Op::Where, &[owns, spaced, nothing])
}

/// Turns ONNX's `[outputs, inputs of a group, height?, width]` into our matrix. `zero` is the code that means 0.
fn arranged(n: &mut Node, image: Value, weights: Value, zero: Option<Value>) -> Result<(Convolution, Value)> {
    let shape =
        n[weights].fixed_shape().filter(|shape| shape.len() > 2).context("its weights must have a fixed shape")?;
    ensure!(!shape.contains(&0), "its weights are empty");
    let groups = usize::try_from(n.int("group")?.unwrap_or(1))
        .ok()
        .filter(|&groups| groups > 0 && shape[0].is_multiple_of(groups));
    let (groups, window) =
        (groups.context("its groups do not divide its outputs")?, window(n, image, shape[2..].to_vec())?);
    ensure!(
        window.0[4 - shape.len()..].iter().map(|slide| &slide.size).eq(&shape[2..]),
        "its kernel_shape is not that of its weights"
    );
    let flat = n.regroup(weights, [0..1, 1..2, 2..shape.len()])?;
    let mut weights = n.apply(Op::Transpose(vec![2, 1, 0]), &[flat])?;
    // Narrow groups, as in depthwise layers, would leave most lanes of the GEMM idle.
    let fills_lanes = |bundle: &usize| {
        groups.is_multiple_of(*bundle) && (bundle * (shape[0] / groups)).is_multiple_of(Convolution::GROUP_GRAIN)
    };
    let bundle = (1..=Convolution::GROUP_GRAIN).find(fills_lanes).unwrap_or(groups);
    if bundle > 1 {
        let nothing = zero.map_or_else(|| n.builder.scalar(n[weights].dtype, 0.0), Ok)?;
        weights = bundled(n, weights, nothing, bundle, shape[0] / groups)?;
    }
    let rank = n.rank(weights)?;
    Ok((Convolution { window, groups: groups / bundle }, n.regroup(weights, [0..rank - 1, rank - 1..rank])?))
}

/// The result has its channels last.
fn convolve(n: &mut Node, how: Convolution, [image, weights]: [Value; 2], zeros: [Option<Value>; 2]) -> Result<Value> {
    let operands = [Some(n.channels_last(image)?), Some(weights), zeros[0], zeros[1]];
    let is_pointwise = how == Convolution { window: Window([Slide::NONE; 2]), groups: 1 };
    Ok(match (is_pointwise, n[weights].dtype.is_float()) {
        (true, true) => n.add(Op::Matmul, &operands[..2])?,
        (true, false) => n.add(Op::MatmulInteger, &operands)?,
        _ => n.add(Op::Convolve(how), &operands)?,
    }[0])
}

/// Weights that are codes, with a scale and zero point for all or for each output, stay codes while they are arranged.
fn float_conv(n: &mut Node, image: Value, weights: Value, bias: Option<Value>) -> Result<Value> {
    let coding = (n[weights.node].op == Op::Dequantize).then(|| n.operands(weights.node));
    let is_per_output = |value: &Value| {
        n.shape(*value).is_ok_and(|shape| {
            shape.iter().rev().take(n.rank(weights).unwrap_or(0).saturating_sub(1)).all(|size| size.is(1))
        })
    };
    let (how, weights) = match coding.filter(|coding| coding[1..].iter().flatten().all(is_per_output)).as_deref() {
        Some(&[Some(codes), scale, zero]) => {
            let mut flat = |value: Option<Value>| {
                value.map(|value| n.builder.regroup(value, std::iter::once(0..n.rank(value)?))).transpose()
            };
            let (scale, zero) = (flat(scale)?, flat(zero)?);
            let (how, codes) = arranged(n, image, codes, zero)?;
            (how, n.add(Op::Dequantize, &[Some(codes), scale, zero])?[0])
        }
        _ => arranged(n, image, weights, None)?,
    };
    let y = convolve(n, how, [image, weights], [None; 2])?;
    let y = n.maybe(Binary::Add, y, bias)?;
    n.channels_first(y)
}

fn conv(n: &mut Node) -> Results {
    Ok(vec![float_conv(n, n.input(0)?, n.input(1)?, n.optional(2))?])
}

fn conv_integer(n: &mut Node) -> Results {
    let (image, zeros) = (n.input(0)?, [n.optional(2), n.optional(3)]);
    let (how, weights) = arranged(n, image, n.input(1)?, zeros[1])?;
    let y = convolve(n, how, [image, weights], zeros)?;
    Ok(vec![n.channels_first(y)?])
}

fn quantized_conv(n: &mut Node) -> Results {
    let coded = |n: &mut Node, x: Value, scale: usize| Coded::along(n, x, n.input(scale)?, n.optional(scale + 1), 0);
    let image = coded(n, n.input(0)?, 1)?.apply(n, Op::Dequantize)?;
    let weights = coded(n, n.input(3)?, 4)?.apply(n, Op::Dequantize)?;
    let bias = n.optional(8).map(|sums| {
        let scale = n.builder.binary(Binary::Mul, n.input(1)?, n.input(4)?)?;
        n.apply(Op::Dequantize, &[sums, scale])
    });
    let (y, to) = (float_conv(n, image, weights, bias.transpose()?)?, n[n.input(7)?].dtype);
    Ok(vec![coded(n, y, 6)?.apply(n, Op::Quantize(to))?])
}

fn pool(n: &mut Node, mut pooling: Pooling) -> Results {
    ensure!(!n.wants_output(1), "the indices of the maxima are not native");
    n.ignore(&["storage_order"]);
    if n.flag("count_include_pad", false)? {
        ensure!(!n.flag("ceil_mode", false)?, "counting padding under ceil_mode is not native");
        pooling = Pooling::PaddedMean;
    }
    let image = n.input(0)?;
    let window = window(n, image, vec![0; n.rank(image)?.saturating_sub(2)])?;
    let source = n.channels_last(image)?;
    let y = n.apply(Op::Pool { window, pooling }, &[source])?;
    Ok(vec![n.channels_first(y)?])
}

fn global_average_pool(n: &mut Node) -> Results {
    let image = n.input(0)?;
    Ok(vec![n.builder.apply(Op::Reduce { reduction: Reduction::Mean, axes: 2..n.rank(image)? }, &[image])?])
}

fn batch_normalization(n: &mut Node) -> Results {
    ensure!(!n.flag("training_mode", false)? && !n.wants_output(1), "training mode is not supported");
    ensure!(n.flag("spatial", true)?, "statistics for each position are not supported");
    n.ignore(&["momentum"]);
    let (x, epsilon) = (n.input(0)?, n.float("epsilon")?.unwrap_or(1e-5));
    let mut per_channel = |input: usize| {
        let runs = std::iter::once(0..1).chain(std::iter::repeat_n(0..0, n.rank(x)?.saturating_sub(2)));
        let value = n.builder.cast(n.input(input)?, n[x].dtype)?;
        n.regroup(value, runs)
    };
    let (weight, shift, mean, variance) = (per_channel(1)?, per_channel(2)?, per_channel(3)?, per_channel(4)?);
    let variance = n.with_number(Binary::Add, variance, epsilon)?;
    let deviation = n.unary(Unary::Sqrt, variance)?;
    let factor = n.binary(Binary::Div, weight, deviation)?;
    let centre = n.binary(Binary::Mul, mean, factor)?;
    let (scaled, offset) = (n.binary(Binary::Mul, x, factor)?, n.binary(Binary::Sub, shift, centre)?);
    Ok(vec![n.binary(Binary::Add, scaled, offset)?])
}
