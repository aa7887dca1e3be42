//! Operators that stand for whole parts of a transformer, spelled out so that the ordinary rules fuse them.
//! Those of `com.microsoft` mean what ONNX Runtime's CPU kernels compute.

mod attention;
mod group_query;
mod heads;
mod layers;
mod masks;
mod multi_head;
mod norms;
mod quantized;
mod rotary;

use super::elementwise::{binary, unary};
use super::{Translation, quantization};
use qfuse_ir::{Binary, NormKind, Unary};
use quantized::through_floats;

const CONTRIB: &str = "com.microsoft";

pub(super) const OPERATORS: &[(&str, &str, Translation)] = &[
    ("", "Attention", |n| n.in_f32(attention::attention)),
    ("", "QLinearMatMul", quantized::matmul),
    ("", "RotaryEmbedding", |n| n.in_f32(rotary::standard)),
    // ONNX Runtime registers this one of its own in the standard domain.
    ("", "SimplifiedLayerNormalization", norms::simplified),
    (CONTRIB, "Attention", |n| n.in_f32(multi_head::projected)),
    (CONTRIB, "BiasGelu", |n| n.in_f32(|n| layers::biased(n, Unary::Gelu))),
    (CONTRIB, "DequantizeLinear", quantization::dequantize),
    (CONTRIB, "DynamicQuantizeMatMul", quantized::dynamic_matmul),
    (CONTRIB, "EmbedLayerNormalization", |n| n.in_f32(norms::embed)),
    (CONTRIB, "FastGelu", |n| n.in_f32(|n| layers::biased(n, Unary::GeluTanh))),
    (CONTRIB, "FusedGemm", |n| n.in_f32(layers::fused_gemm)),
    (CONTRIB, "FusedMatMul", |n| n.in_f32(layers::fused_matmul)),
    (CONTRIB, "Gelu", |n| unary(n, Unary::Gelu)),
    (CONTRIB, "GroupQueryAttention", |n| n.in_f32(group_query::attention)),
    (CONTRIB, "MatMulIntegerToFloat", |n| n.in_f32(quantized::matmul_to_float)),
    (CONTRIB, "MultiHeadAttention", |n| n.in_f32(multi_head::separate)),
    (CONTRIB, "QAttention", |n| n.in_f32(multi_head::quantized)),
    (CONTRIB, "QGemm", quantized::gemm),
    (CONTRIB, "QLinearAdd", |n| through_floats(n, &[0, 3], 6, |n| binary(n, Binary::Add))),
    (CONTRIB, "QLinearConcat", quantized::concat),
    (CONTRIB, "QLinearLeakyRelu", |n| through_floats(n, &[0], 3, super::activation::leaky_relu)),
    (CONTRIB, "QLinearMul", |n| through_floats(n, &[0, 3], 6, |n| binary(n, Binary::Mul))),
    (CONTRIB, "QLinearSigmoid", |n| through_floats(n, &[0], 3, |n| unary(n, Unary::Sigmoid))),
    (CONTRIB, "QLinearSoftmax", quantized::softmax),
    (CONTRIB, "QLinearWhere", quantized::select),
    (CONTRIB, "QuantizeLinear", quantization::quantize),
    (CONTRIB, "QuickGelu", |n| n.in_f32(layers::quick_gelu)),
    (CONTRIB, "RotaryEmbedding", |n| n.in_f32(rotary::contrib)),
    (CONTRIB, "SkipLayerNormalization", |n| n.in_f32(|n| norms::skip(n, NormKind::Layer))),
    (CONTRIB, "SkipSimplifiedLayerNormalization", |n| n.in_f32(|n| norms::skip(n, NormKind::Rms))),
];
