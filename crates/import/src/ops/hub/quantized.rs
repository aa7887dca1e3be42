//! Operators on codes. Most become Dequantize, the float operator and Quantize, which the rules take to integers.

use crate::node::Node;
use crate::ops::quantization::Coded;
use crate::ops::{Results, Translation, matrix, norm, same, shape};
use anyhow::{Context, Result, ensure};
use qfuse_ir::{Binary, DType, Op, Value};

/// `x` with the scale and the zero point that are the input `scale` and the next. A vector of them runs along `axis`.
fn coded(n: &mut Node, x: Value, scale: usize, axis: i64) -> Result<Coded> {
    let (scale, zero) = (n.input(scale)?, n.optional(scale + 1));
    if n.rank(scale)? > 1 {
        return Ok(Coded { x, scale: n.cast(scale, DType::F32)?, zero });
    }
    Coded::along(n, x, scale, zero, axis)
}

/// Like [`coded`], where one scale must cover the tensor.
fn coded_whole(n: &mut Node, x: Value, scale: usize) -> Result<Coded> {
    ensure!(n.length(n.input(scale)?)? == 1, "input {scale} must be a single scale");
    coded(n, x, scale, 0)
}

fn encode(n: &mut Node, y: Value, scale: usize, like: Value) -> Results {
    let to = n[n.optional(scale + 1).unwrap_or(like)].dtype;
    Ok(vec![coded_whole(n, y, scale)?.apply(n, Op::Quantize(to))?])
}

/// Translates the float operator with `inputs` in place of the node's own.
fn with_inputs(n: &mut Node, inputs: Vec<Value>, translate: impl FnOnce(&mut Node) -> Results) -> Result<Value> {
    let own = std::mem::replace(&mut n.inputs, inputs.into_iter().map(Some).collect());
    let y = translate(n)?[0];
    n.inputs = own;
    Ok(y)
}

/// The values of the inputs at `codes`, each of which its scale and zero point follow.
fn decode_all(n: &mut Node, codes: &[usize]) -> Results {
    codes.iter().map(|&input| coded_whole(n, n.input(input)?, input + 1)?.apply(n, Op::Dequantize)).collect()
}

pub(super) fn through_floats(n: &mut Node, codes: &[usize], output_scale: usize, translate: Translation) -> Results {
    let (like, values) = (n.input(*codes.first().context("it has no inputs to work on")?)?, decode_all(n, codes)?);
    let y = with_inputs(n, values, translate)?;
    encode(n, y, output_scale, like)
}

pub(super) fn concat(n: &mut Node) -> Results {
    through_floats(n, &(2..n.inputs.len()).step_by(3).collect::<Vec<_>>(), 0, shape::concat)
}

pub(super) fn softmax(n: &mut Node) -> Results {
    n.opset = n.int("opset")?.context("it does not give the opset of its Softmax")?;
    through_floats(n, &[0], 3, norm::softmax)
}

pub(super) fn select(n: &mut Node) -> Results {
    let operands = [vec![n.input(0)?], decode_all(n, &[1, 4])?].concat();
    let y = with_inputs(n, operands, |n| same(n, Op::Where))?;
    encode(n, y, 7, n.input(1)?)
}

/// The product of two tensors of codes, whose scales are the inputs 1 and 4: for rows and for columns, if vectors.
fn product_of_codes(n: &mut Node, a: Value, b: Value) -> Result<Value> {
    let values = vec![coded(n, a, 1, -2)?.apply(n, Op::Dequantize)?, coded(n, b, 4, -1)?.apply(n, Op::Dequantize)?];
    with_inputs(n, values, |n| matrix::matmul(n, Op::Matmul))
}

pub(super) fn matmul(n: &mut Node) -> Results {
    let (a, b) = (n.input(0)?, n.input(3)?);
    let y = product_of_codes(n, a, b)?;
    encode(n, y, 6, a)
}

pub(super) fn gemm(n: &mut Node) -> Results {
    let mut matrix = |input: usize, transposed: &str| {
        let x = n.input(input)?;
        ensure!(n.rank(x)? == 2, "input {input} must have rank 2");
        if n.flag(transposed, false)? { n.swap_axes(x, 2, 1) } else { Ok(x) }
    };
    let (a, b) = (matrix(0, "transA")?, matrix(3, "transB")?);
    let mut y = product_of_codes(n, a, b)?;
    if let Some(bias) = n.optional(6) {
        // The bias is in units of the integer sums.
        let unit = n.builder.binary(Binary::Mul, n.input(1)?, n.input(4)?)?;
        let bias = n.cast(bias, DType::F32)?;
        let bias = n.binary(Binary::Mul, bias, unit)?;
        y = n.binary(Binary::Add, y, bias)?;
    }
    let factor = n.float("alpha")?.unwrap_or(1.0);
    y = matrix::scaled(n, y, factor)?;
    if n.optional(7).is_some() { encode(n, y, 7, a) } else { Ok(vec![y]) }
}

/// The integer product times its scales, as ONNX Runtime's dynamic quantizer spells it.
pub(super) fn scaled_product(n: &mut Node, a: Coded, b: Coded) -> Result<Value> {
    let sums = n.add(Op::MatmulInteger, &[Some(a.x), Some(b.x), a.zero, b.zero])?[0];
    let operands = [n.cast(sums, DType::F32)?, n.binary(Binary::Mul, a.scale, b.scale)?];
    n.apply(Op::Binary(Binary::Mul), &operands)
}

pub(super) fn dynamic_matmul(n: &mut Node) -> Results {
    let codes = n.builder.add(Op::DynamicQuantize, &[Some(n.input(0)?)])?;
    let weights = Coded { x: n.input(1)?, scale: n.input(2)?, zero: n.optional(3) };
    let product = scaled_product(n, Coded { x: codes[0], scale: codes[1], zero: Some(codes[2]) }, weights)?;
    Ok(vec![n.builder.maybe(Binary::Add, product, n.optional(4))?])
}

pub(super) fn matmul_to_float(n: &mut Node) -> Results {
    let a = Coded { x: n.input(0)?, scale: n.input(2)?, zero: n.optional(4) };
    let b = Coded { x: n.input(1)?, scale: n.input(3)?, zero: n.optional(5) };
    let product = scaled_product(n, a, b)?;
    Ok(vec![n.builder.maybe(Binary::Add, product, n.optional(6))?])
}
