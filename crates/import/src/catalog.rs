//! Lists what can be imported, from the tables that the importer itself uses.

use crate::{OPSETS, control, ops};
use itertools::Itertools;
use qfuse_fallback::{Checked, checked};

/// The operators of the standard domain.
const STANDARD: &str = "\
    Abs Acos Acosh Add AffineGrid And ArgMax ArgMin Asin Asinh Atan Atanh Attention AveragePool BatchNormalization \
    Bernoulli BitCast BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor BlackmanWindow Cast CastLike \
    CausalConvWithState Ceil Celu CenterCropPad Clip Col2Im Compress Concat ConcatFromSequence Constant \
    ConstantOfShape Conv ConvInteger ConvTranspose Cos Cosh CumProd CumSum DFT DeformConv DepthToSpace \
    DequantizeLinear DequantizePacked Det Div Dropout DynamicQuantizeLinear Einsum Elu Equal Erf Exp Expand Expm1 \
    EyeLike Flatten Floor GRU Gather GatherElements GatherND GeGLU Gelu Gemm GlobalAveragePool GlobalLpPool \
    GlobalMaxPool Greater GreaterOrEqual GridSample GroupNormalization GroupedMatMul HammingWindow HannWindow \
    HardSigmoid HardSwish Hardmax Identity If ImageDecoder InstanceNormalization IsInf IsNaN LRN LSTM \
    LayerNormalization LeakyRelu Less LessOrEqual LinearAttention Log Log1p LogCumSumExp LogSoftmax Loop \
    LpNormalization LpPool MatMul MatMulInteger Max MaxPool MaxRoiPool MaxUnpool Mean MeanVarianceNormalization \
    MelWeightMatrix Min Mish Mod Mul Multinomial Neg NegativeLogLikelihoodLoss NonMaxSuppression NonZero Not OneHot \
    Optional OptionalGetElement OptionalHasElement Or PRelu Pack Pad Pow QLinearConv QLinearMatMul QuantizeLinear \
    RMSNormalization RNN RandomNormal RandomNormalLike RandomUniform RandomUniformLike Range Reciprocal ReduceL1 \
    ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare \
    RegexFullMatch Relu Reshape Resize ReverseSequence RoiAlign RotaryEmbedding Round STFT Scan Scatter \
    ScatterElements ScatterND Selu SequenceAt SequenceConstruct SequenceEmpty SequenceErase SequenceInsert \
    SequenceLength SequenceMap Shape Shrink Sigmoid Sign Sin Sinh Size Slice Softmax SoftmaxCrossEntropyLoss \
    Softplus Softsign SpaceToDepth Split SplitToSequence Sqrt Squeeze StringConcat StringNormalizer StringSplit Sub \
    Sum SwiGLU Swish Tan Tanh TensorScatter TfIdfVectorizer ThresholdedRelu Tile TopK Transpose Trilu Unique Unpack \
    Unsqueeze Upsample Where Xor";

/// By domain, which is empty for the standard one, and name.
fn native() -> impl Iterator<Item = (&'static str, &'static str)> {
    ops::all().map(|(domain, name, _)| (domain, name)).chain(control::OPERATORS.map(|name| ("", name)))
}

/// The names of the ONNX operators that can be imported.
pub fn operators() -> impl Iterator<Item = &'static str> {
    native().map(|(_, name)| name).chain(checked().map(|checked| checked.operator)).sorted().dedup()
}

/// Names as code, in lines of a readable length.
fn paragraph<'a>(names: impl Iterator<Item = &'a str>) -> String {
    let lines = names.sorted().dedup().chunks(6);
    lines.into_iter().map(|line| line.map(|name| format!("`{name}`")).join(", ")).join(",\n")
}

fn row(checked: &Checked) -> String {
    let Checked { operator, opsets, types, attributes, .. } = checked;
    let role = if native().contains(&("", *operator)) { "second choice" } else { "always" };
    let types = types.iter().map(|dtype| dtype.onnx_name()).join(", ");
    let attributes = attributes.iter().map(|attribute| format!("`{}`", attribute.replace('|', "/"))).join(", ");
    format!("| `{operator}` | {role} | {} to {} | {types} | {attributes} |", opsets.start(), opsets.end())
}

/// The page `docs/operators.md`.
pub fn catalog() -> String {
    let section = |(domain, operators): (&str, Vec<&str>)| {
        format!("### {}\n\n{}", if domain.is_empty() { "ai.onnx" } else { domain }, paragraph(operators.into_iter()))
    };
    let is_missing = |name: &&str| !control::has("", name) && !ops::has("", name);
    format!(
        include_str!("catalog.md"),
        first = OPSETS.start(),
        last = OPSETS.end(),
        native = native().into_group_map().into_iter().sorted().map(section).join("\n\n"),
        tract = checked().sorted_by_key(|checked| checked.operator).map(row).join("\n"),
        unsupported = paragraph(STANDARD.split_whitespace().filter(is_missing)),
    )
}
