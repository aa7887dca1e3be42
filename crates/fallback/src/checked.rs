//! The operators that run on tract. An entry is tested by the ONNX suite, or against ONNX Runtime.

use crate::guards;
use crate::rule::Form::{self, Broadcast, Keeps, Rank, RankFrom, Same};
use crate::rule::{Candidate, Checked};
use anyhow::{Context, Result};
use qfuse_ir::DType::{self, Bool, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64};

/// The last opset in which no operator here has changed its meaning. Reading a new one does not move it.
const NEWEST: i64 = 29;

const FLOATS: &[DType] = &[F32, F64];
const INTEGERS: &[DType] = &[U8, I8, U16, I16, U32, I32, U64, I64];
const ANY: &[DType] = &[Bool, U8, I8, U16, I16, U32, I32, U64, I64, F32, F64];

type Results = &'static [(Option<DType>, Form)];

const fn entry(operator: &'static str, since: i64, types: &'static [DType], results: Results) -> Checked {
    let (opsets, guard) = (since..=NEWEST, |_: &Candidate| Ok(()));
    Checked { operator, opsets, types, attributes: &[], without: &[], parameters: &[], results, guard }
}

const fn function(operator: &'static str) -> Checked {
    entry(operator, 7, FLOATS, &[(None, Same)])
}

const fn binary(operator: &'static str, types: &'static [DType]) -> Checked {
    Checked { without: &[2], ..entry(operator, 7, types, &[(None, Broadcast)]) }
}

const fn comparison(operator: &'static str) -> Checked {
    entry(operator, 7, &[U64], &[(Some(Bool), Broadcast)])
}

const ELEMENTWISE: &[Checked] = &[
    function("Acos"),
    function("Acosh"),
    function("Asin"),
    function("Asinh"),
    function("Atan"),
    function("Atanh"),
    function("Cosh"),
    function("Sinh"),
    function("Tan"),
    binary("BitwiseAnd", INTEGERS),
    binary("BitwiseOr", INTEGERS),
    binary("BitwiseXor", INTEGERS),
    entry("BitwiseNot", 18, INTEGERS, &[(None, Same)]),
    binary("Add", &[U64]),
    binary("Div", &[U64]),
    binary("Max", &[U64]),
    binary("Min", &[U64]),
    binary("Mul", &[U64]),
    binary("Sub", &[U64]),
    comparison("Equal"),
    comparison("Greater"),
    comparison("GreaterOrEqual"),
    comparison("Less"),
    comparison("LessOrEqual"),
    Checked { attributes: &["fmod=1"], guard: guards::modulo, ..binary("Mod", &[U64, F32, F64]) },
];

const PRODUCTS: &[Checked] = &[
    entry("MatMul", 7, &[F64], &[(None, RankFrom(product_rank))]),
    Checked {
        attributes: &["equation"],
        guard: guards::einsum,
        ..entry("Einsum", 12, FLOATS, &[(None, RankFrom(|_| None))])
    },
];

fn product_rank(node: &Candidate) -> Option<usize> {
    let (a, b) = (node.shape(0)?.len(), node.shape(1)?.len());
    if a.min(b) == 1 { Some(a.max(b) - 1) } else { Some(a.max(b)) }
}

const CONVOLUTION: &[&str] = &["auto_pad", "dilations", "group", "kernel_shape", "pads", "strides"];

const IMAGES: &[Checked] = &[
    Checked { attributes: CONVOLUTION, ..entry("Conv", 7, &[F32], &[(None, Keeps(1))]) },
    Checked { attributes: CONVOLUTION, ..entry("ConvInteger", 10, &[U8], &[(Some(I32), Keeps(1))]) },
    Checked {
        attributes: &[
            "auto_pad",
            "dilations",
            "group",
            "kernel_shape",
            "output_padding",
            "output_shape",
            "pads",
            "strides",
        ],
        guard: guards::conv_transpose,
        ..entry("ConvTranspose", 7, &[F32], &[(None, Keeps(1))])
    },
    Checked {
        attributes: &["auto_pad", "ceil_mode", "count_include_pad", "dilations", "kernel_shape", "pads", "strides"],
        guard: guards::average_pool,
        ..entry("AveragePool", 7, &[F32], &[(None, Keeps(2))])
    },
    Checked {
        attributes: &["auto_pad", "ceil_mode", "dilations", "kernel_shape", "pads", "storage_order", "strides"],
        ..entry("MaxPool", 7, &[U8, F32], &[(None, Keeps(2)), (Some(I64), Keeps(2))])
    },
    entry("GlobalAveragePool", 7, &[F32], &[(None, Keeps(2))]),
    Checked {
        attributes: &["epsilon", "momentum", "spatial=1", "training_mode=0"],
        parameters: &[1, 2, 3, 4],
        ..entry("BatchNormalization", 7, &[F32], &[(None, Same)])
    },
    Checked { attributes: &["alpha", "beta", "bias", "size"], ..entry("LRN", 7, &[F32], &[(None, Same)]) },
    Checked {
        attributes: &[
            "antialias",
            "axes",
            "coordinate_transformation_mode",
            "cubic_coeff_a",
            "exclude_outside",
            "extrapolation_value",
            "keep_aspect_ratio_policy",
            "mode",
            "nearest_mode",
        ],
        parameters: &[1, 2, 3],
        ..entry("Resize", 11, &[F32], &[(None, Keeps(0))])
    },
    Checked {
        attributes: &["align_corners", "mode", "padding_mode"],
        guard: guards::grid_sample,
        ..entry("GridSample", 16, &[F32], &[(None, Keeps(2))])
    },
    Checked {
        attributes: &["center_point_box"],
        parameters: &[2, 3, 4],
        guard: guards::non_max_suppression,
        ..entry("NonMaxSuppression", 10, &[F32], &[(Some(I64), Rank(2))])
    },
];

const fn recurrent(operator: &'static str, attributes: &'static [&'static str]) -> Checked {
    let results = &[(None, Rank(4)), (None, Rank(3)), (None, Rank(3))];
    // tract does not read the lengths of the sequences.
    Checked { attributes, without: &[4], ..entry(operator, 7, &[F32], results) }
}

const SEQUENCES: &[Checked] = &[
    recurrent("GRU", &["direction", "hidden_size", "layout", "linear_before_reset"]),
    recurrent("LSTM", &["direction", "hidden_size", "input_forget=0", "layout"]),
    recurrent("RNN", &["direction", "hidden_size", "layout"]),
    Checked {
        attributes: &["axis", "inverse", "onesided"],
        without: &[1],
        parameters: &[2],
        guard: guards::dft,
        ..entry("DFT", 17, FLOATS, &[(None, Keeps(0))])
    },
    Checked { attributes: &["onesided"], parameters: &[1, 2, 3], ..entry("STFT", 17, &[F32], &[(None, Rank(4))]) },
    Checked {
        attributes: &["output_datatype=1"],
        parameters: &[0, 1, 2, 3, 4],
        ..entry("MelWeightMatrix", 17, &[I32, I64], &[(Some(F32), Rank(2))])
    },
];

const REDUCTION: &str = "reduction=none|add|mul|max|min";

const INDICES: &[Checked] = &[
    entry("NonZero", 9, ANY, &[(Some(I64), Rank(2))]),
    Checked { attributes: &["axis"], ..entry("Scatter", 9, ANY, &[(None, Same)]) },
    Checked { attributes: &["axis", REDUCTION], ..entry("ScatterElements", 11, ANY, &[(None, Same)]) },
    Checked { attributes: &[REDUCTION], ..entry("ScatterND", 11, ANY, &[(None, Same)]) },
    Checked {
        attributes: &["axis", "largest", "sorted"],
        parameters: &[1],
        ..entry("TopK", 10, &[I32, U64, I64, F32, F64], &[(None, Keeps(0)), (Some(I64), Keeps(0))])
    },
];

pub(crate) fn terms_of(operator: &str) -> Result<&'static Checked> {
    checked().find(|checked| checked.operator == operator).context("tract is not known to have it")
}

pub fn checked() -> impl Iterator<Item = &'static Checked> {
    [ELEMENTWISE, PRODUCTS, IMAGES, SEQUENCES, INDICES].into_iter().flatten()
}
