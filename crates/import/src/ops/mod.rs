//! The translation of each ONNX operator into plain qfuse operators.

mod blocks;
mod cast;
mod convolution;
mod elementwise;
mod hub;
mod matrix;
mod norm;
mod quantization;
mod shape;

use crate::node::Node;
use anyhow::Result;
use elementwise::{binary, unary};
use qfuse_ir::{Binary, NormKind, Op, Reduction, Unary, Value};

type Results = Result<Vec<Value>>;
type Translation = fn(&mut Node) -> Results;

const OPERATORS: &[(&str, Translation)] = &[
    ("Abs", |n| unary(n, Unary::Abs)),
    ("Add", |n| binary(n, Binary::Add)),
    ("And", |n| binary(n, Binary::And)),
    ("Cast", cast::cast),
    ("CastLike", cast::cast),
    ("Ceil", |n| unary(n, Unary::Ceil)),
    ("Clip", elementwise::clip),
    ("Concat", shape::concat),
    ("Constant", shape::constant),
    ("ConstantOfShape", shape::constant_of_shape),
    ("Cos", |n| unary(n, Unary::Cos)),
    ("DequantizeLinear", quantization::dequantize),
    ("Div", |n| binary(n, Binary::Div)),
    ("Dropout", elementwise::dropout),
    ("DynamicQuantizeLinear", |n| same(n, Op::DynamicQuantize)),
    ("Equal", |n| binary(n, Binary::Equal)),
    ("Erf", |n| unary(n, Unary::Erf)),
    ("Exp", |n| unary(n, Unary::Exp)),
    ("Expand", |n| same(n, Op::Expand)),
    ("Flatten", shape::flatten),
    ("Floor", |n| unary(n, Unary::Floor)),
    ("Gather", shape::gather),
    ("Gelu", elementwise::gelu),
    ("Gemm", |n| n.in_f32(matrix::gemm)),
    ("Greater", |n| elementwise::reversed(n, Binary::Less)),
    ("GreaterOrEqual", |n| elementwise::reversed(n, Binary::LessOrEqual)),
    ("Identity", |n| Ok(vec![n.input(0)?])),
    ("IsNaN", |n| unary(n, Unary::IsNan)),
    ("LayerNormalization", |n| norm::normalization(n, NormKind::Layer)),
    ("Less", |n| binary(n, Binary::Less)),
    ("LessOrEqual", |n| binary(n, Binary::LessOrEqual)),
    ("Log", |n| unary(n, Unary::Log)),
    ("MatMul", |n| n.in_f32(|n| matrix::matmul(n, Op::Matmul))),
    ("MatMulInteger", |n| matrix::matmul(n, Op::MatmulInteger)),
    ("Max", |n| binary(n, Binary::Max)),
    ("Min", |n| binary(n, Binary::Min)),
    ("Mul", |n| binary(n, Binary::Mul)),
    ("Neg", |n| unary(n, Unary::Neg)),
    ("Not", |n| unary(n, Unary::Not)),
    ("Or", |n| binary(n, Binary::Or)),
    ("Pow", elementwise::pow),
    ("QuantizeLinear", quantization::quantize),
    ("RMSNormalization", |n| norm::normalization(n, NormKind::Rms)),
    ("Range", |n| same(n, Op::Range)),
    ("Reciprocal", |n| unary(n, Unary::Reciprocal)),
    ("ReduceL2", |n| n.in_f32(norm::reduce_l2)),
    ("ReduceMax", |n| norm::reduce(n, Reduction::Max)),
    ("ReduceMean", |n| n.in_f32(|n| norm::reduce(n, Reduction::Mean))),
    ("ReduceMin", |n| norm::reduce(n, Reduction::Min)),
    ("ReduceSum", |n| n.in_f32(|n| norm::reduce(n, Reduction::Sum))),
    ("Relu", |n| unary(n, Unary::Relu)),
    ("Reshape", shape::reshape),
    ("Round", |n| unary(n, Unary::Round)),
    ("Shape", shape::shape),
    ("Sigmoid", |n| unary(n, Unary::Sigmoid)),
    ("Sin", |n| unary(n, Unary::Sin)),
    ("Size", shape::size),
    ("Slice", shape::slice),
    ("Softmax", |n| n.in_f32(norm::softmax)),
    ("Split", shape::split),
    ("Sqrt", |n| unary(n, Unary::Sqrt)),
    ("Squeeze", shape::squeeze),
    ("Sub", |n| binary(n, Binary::Sub)),
    ("Sum", |n| binary(n, Binary::Add)),
    ("Tanh", |n| unary(n, Unary::Tanh)),
    ("Tile", shape::tile),
    ("Transpose", shape::transpose),
    ("Unsqueeze", shape::unsqueeze),
    ("Where", |n| same(n, Op::Where)),
];

/// Each operator's domain, which is empty for the standard one, its name and its translation.
pub(crate) fn all() -> impl Iterator<Item = (&'static str, &'static str, Translation)> {
    let standard = OPERATORS.iter().chain(convolution::OPERATORS).map(|&(name, translation)| ("", name, translation));
    standard.chain(hub::OPERATORS.iter().chain(blocks::OPERATORS).copied())
}

pub(crate) fn find(domain: &str, operator: &str) -> Option<Translation> {
    let domain = if crate::is_standard(domain) { "" } else { domain };
    all().find(|&(own, name, _)| (own, name) == (domain, operator)).map(|(_, _, translation)| translation)
}

/// An operator that qfuse has with the same operands.
fn same(n: &mut Node, op: Op) -> Results {
    Ok(n.builder.add(op, &n.inputs)?.to_vec())
}
