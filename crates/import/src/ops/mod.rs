//! The translation of each ONNX operator into plain qfuse operators.

mod activation;
mod arithmetic;
mod axes;
mod blocks;
mod cast;
mod causal;
mod convolution;
mod cumulative;
mod depth;
mod einsum;
mod elementwise;
mod foreign;
mod generate;
mod hub;
mod indexing;
mod loss;
mod matrix;
mod norm;
mod pad;
mod positions;
mod quantization;
mod reduce;
mod shape;

use crate::node::Node;
use crate::term::Term;
use anyhow::{Context, Result, anyhow};
use elementwise::{binary, formula, unary};
use qfuse_ir::{Binary, DType, NormKind, Op, Reduction, Unary, Value};

type Results = Result<Vec<Value>>;
type Translation = fn(&mut Node) -> Results;

const OPERATORS: &[(&str, Translation)] = &[
    ("Abs", |n| unary(n, Unary::Abs)),
    ("Add", |n| binary(n, Binary::Add)),
    ("And", |n| binary(n, Binary::And)),
    ("ArgMax", |n| reduce::arg(n, Reduction::Max)),
    ("ArgMin", |n| reduce::arg(n, Reduction::Min)),
    ("BitCast", arithmetic::bit_cast),
    ("BitShift", arithmetic::bit_shift),
    ("BlackmanWindow", |n| generate::window(n, &[0.42, -0.5, 0.08])),
    ("Cast", cast::cast),
    ("CastLike", cast::cast),
    ("CausalConvWithState", |n| n.in_f32(causal::convolution_with_state)),
    ("Ceil", |n| unary(n, Unary::Ceil)),
    ("Celu", activation::celu),
    ("CenterCropPad", pad::center_crop_pad),
    ("Clip", elementwise::clip),
    ("Compress", indexing::compress),
    ("Concat", shape::concat),
    ("Constant", shape::constant),
    ("ConstantOfShape", shape::constant_of_shape),
    ("Cos", |n| unary(n, Unary::Cos)),
    ("CumProd", |n| n.in_f32(|n| cumulative::cumulative(n, 1.0, |a, b| a * b))),
    ("CumSum", |n| n.in_f32(|n| cumulative::cumulative(n, 0.0, |a, b| a + b))),
    ("DepthToSpace", depth::depth_to_space),
    ("DequantizeLinear", quantization::dequantize),
    ("Div", |n| binary(n, Binary::Div)),
    ("Dropout", elementwise::dropout),
    ("DynamicQuantizeLinear", |n| same(n, Op::DynamicQuantize)),
    ("Einsum", |n| n.in_f32(einsum::einsum)),
    ("Elu", activation::elu),
    ("Equal", |n| binary(n, Binary::Equal)),
    ("Erf", |n| unary(n, Unary::Erf)),
    ("Exp", |n| unary(n, Unary::Exp)),
    ("Expand", |n| same(n, Op::Expand)),
    ("Expm1", |n| formula(n, |x| x.expm1())),
    ("EyeLike", generate::eye_like),
    ("Flatten", shape::flatten),
    ("Floor", |n| unary(n, Unary::Floor)),
    ("Gather", shape::gather),
    ("GatherElements", indexing::gather_elements),
    ("GatherND", indexing::gather_nd),
    ("GeGLU", activation::geglu),
    ("Gelu", elementwise::gelu),
    ("Gemm", |n| n.in_f32(matrix::gemm)),
    ("GlobalLpPool", |n| n.in_f32(reduce::global_lp_pool)),
    ("GlobalMaxPool", reduce::global_max_pool),
    ("Greater", |n| elementwise::reversed(n, Binary::Less)),
    ("GreaterOrEqual", |n| elementwise::reversed(n, Binary::LessOrEqual)),
    ("GroupNormalization", |n| n.in_f32(norm::group_normalization)),
    ("GroupedMatMul", |n| n.in_f32(matrix::grouped_matmul)),
    ("HammingWindow", generate::hamming_window),
    ("HannWindow", |n| generate::window(n, &[0.5, -0.5])),
    ("HardSigmoid", activation::hard_sigmoid),
    ("HardSwish", |n| formula(n, activation::hard_swish)),
    ("Hardmax", |n| norm::softmax_family(n, norm::first_largest)),
    ("Identity", |n| Ok(vec![n.input(0)?])),
    ("InstanceNormalization", |n| n.in_f32(norm::instance_normalization)),
    ("IsInf", arithmetic::is_inf),
    ("IsNaN", |n| unary(n, Unary::IsNan)),
    ("LayerNormalization", |n| norm::normalization(n, NormKind::Layer)),
    ("LeakyRelu", activation::leaky_relu),
    ("Less", |n| binary(n, Binary::Less)),
    ("LessOrEqual", |n| binary(n, Binary::LessOrEqual)),
    ("Log", elementwise::log),
    ("Log1p", |n| formula(n, |x| x.log1p())),
    ("LogCumSumExp", |n| n.in_f32(cumulative::log_cum_sum_exp)),
    ("LogSoftmax", |n| norm::softmax_family(n, norm::log_probabilities)),
    ("LpNormalization", |n| n.in_f32(norm::lp_normalization)),
    ("MatMul", |n| n.in_f32(|n| matrix::matmul(n, Op::Matmul))),
    ("MatMulInteger", |n| matrix::matmul(n, Op::MatmulInteger)),
    ("Max", |n| binary(n, Binary::Max)),
    ("Mean", |n| n.in_f32(arithmetic::mean)),
    ("MeanVarianceNormalization", |n| n.in_f32(norm::mean_variance_normalization)),
    ("Min", |n| binary(n, Binary::Min)),
    ("Mish", |n| formula(n, activation::mish)),
    ("Mod", |n| n.in_f32(arithmetic::modulo)),
    ("Mul", |n| binary(n, Binary::Mul)),
    ("Neg", |n| unary(n, Unary::Neg)),
    ("NegativeLogLikelihoodLoss", |n| n.in_f32(loss::negative_log_likelihood)),
    ("Not", |n| unary(n, Unary::Not)),
    ("OneHot", generate::one_hot),
    ("OptionalGetElement", |n| Ok(vec![n.input(0)?])),
    ("OptionalHasElement", |n| Ok(vec![n.builder.scalar(DType::Bool, n.optional(0).is_some().into())?])),
    ("Or", |n| binary(n, Binary::Or)),
    ("PRelu", activation::prelu),
    ("Pad", pad::pad),
    ("Pow", elementwise::pow),
    ("QuantizeLinear", quantization::quantize),
    ("RMSNormalization", |n| norm::normalization(n, NormKind::Rms)),
    ("Range", generate::range),
    ("Reciprocal", |n| unary(n, Unary::Reciprocal)),
    ("ReduceL1", |n| reduce::sum(n, Term::abs, Term::clone)),
    ("ReduceL2", |n| reduce::sum(n, |x| x * x, Term::sqrt)),
    ("ReduceLogSum", |n| reduce::sum(n, Term::clone, Term::log)),
    ("ReduceLogSumExp", reduce::log_sum_exp),
    ("ReduceMax", |n| reduce::plain(n, Reduction::Max)),
    ("ReduceMean", |n| reduce::plain(n, Reduction::Mean)),
    ("ReduceMin", |n| reduce::plain(n, Reduction::Min)),
    ("ReduceProd", reduce::prod),
    ("ReduceSum", |n| reduce::plain(n, Reduction::Sum)),
    ("ReduceSumSquare", |n| reduce::sum(n, |x| x * x, Term::clone)),
    ("Relu", |n| unary(n, Unary::Relu)),
    ("Reshape", shape::reshape),
    ("ReverseSequence", indexing::reverse_sequence),
    ("Round", |n| unary(n, Unary::Round)),
    ("ScatterND", indexing::scatter_nd),
    ("Selu", activation::selu),
    ("Shape", shape::shape),
    ("Shrink", activation::shrink),
    ("Sigmoid", |n| unary(n, Unary::Sigmoid)),
    ("Sign", arithmetic::sign),
    ("Sin", |n| unary(n, Unary::Sin)),
    ("Size", shape::size),
    ("Slice", shape::slice),
    ("Softmax", norm::softmax),
    ("SoftmaxCrossEntropyLoss", |n| n.in_f32(loss::softmax_cross_entropy)),
    ("Softplus", |n| formula(n, activation::softplus)),
    ("Softsign", |n| formula(n, |x| &x / (x.abs() + 1))),
    ("SpaceToDepth", depth::space_to_depth),
    ("Split", shape::split),
    ("Sqrt", |n| unary(n, Unary::Sqrt)),
    ("Squeeze", shape::squeeze),
    ("Sub", |n| binary(n, Binary::Sub)),
    ("Sum", |n| binary(n, Binary::Add)),
    ("SwiGLU", activation::swiglu),
    ("Swish", activation::swish),
    ("Tanh", |n| unary(n, Unary::Tanh)),
    ("ThresholdedRelu", activation::thresholded_relu),
    ("Tile", shape::tile),
    ("Transpose", shape::transpose),
    ("Trilu", generate::trilu),
    ("Unsqueeze", shape::unsqueeze),
    ("Where", elementwise::select),
    ("Xor", arithmetic::xor),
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

fn is_on_tract(domain: &str, operator: &str) -> bool {
    crate::is_standard(domain) && qfuse_fallback::checked().any(|checked| checked.operator == operator)
}

/// Whether any form of an operator can be imported.
pub(crate) fn has(domain: &str, operator: &str) -> bool {
    find(domain, operator).is_some() || is_on_tract(domain, operator)
}

/// Translates natively where that is possible, and otherwise tries tract.
pub(crate) fn translate(n: &mut Node, domain: &str, operator: &str) -> Results {
    let untouched = is_on_tract(domain, operator).then(|| (n.inputs.clone(), n.attributes.clone()));
    let native = find(domain, operator).map(|translate| {
        let values = translate(n)?;
        let extra = (values.len()..n.outputs.len()).find(|&index| n.wants_output(index));
        extra.map_or(Ok(()), |index| Err(anyhow!("its output '{}' is not supported", n.outputs[index])))?;
        n.refuse_unread_attributes().map(|()| values)
    });
    match (native, untouched) {
        (native @ (None | Some(Err(_))), Some((inputs, attributes))) => {
            n.inputs = inputs;
            foreign::translate(n, operator, attributes).map_err(|second| match native {
                Some(Err(first)) => anyhow!("{first:#}; and {second:#}"),
                _ => second,
            })
        }
        (native, _) => native.context("the operator is not supported")?,
    }
}

/// An operator that qfuse has with the same operands.
fn same(n: &mut Node, op: Op) -> Results {
    Ok(n.builder.add(op, &n.inputs)?.to_vec())
}
