//! Takes graphs with Quantize and Dequantize pairs to integer products, without changing what they mean.

use crate::rule::{Match, Rule, require, rule};
use egg::Id;
use qfuse_ir::{DType, Dim, Op};

/// The longest sum of products of 8-bit codes, less their zero points, that always fits 32 bits.
const DEEPEST: i64 = i32::MAX as i64 / (255 * 255);

const OPERANDS: &str = "(dequantize ?a ?as ?az) (dequantize ?b ?bs ?bz)";

pub(super) fn rules() -> Vec<Rule> {
    vec![
        rule("move-codes", ["(transpose ?order (dequantize ?x ?scale ?zero))"], |m| {
            transpose_coding(m)?;
            m.build("(dequantize (transpose ?order ?x) ?scale ?zero)")
        }),
        rule("move-codes", ["(transpose ?order (quantize ?to ?x ?scale ?zero))"], |m| {
            transpose_coding(m)?;
            m.build("(quantize ?to (transpose ?order ?x) ?scale ?zero)")
        }),
        rule("move-codes", ["(reshape (dequantize ?x ?scale ?zero) ?shape)"], |m| {
            require(m.is_single("?scale") && m.is_single("?zero"))?;
            m.build("(dequantize (reshape ?x ?shape) ?scale ?zero)")
        }),
        rule("move-codes", ["(reshape (quantize ?to ?x ?scale ?zero) ?shape)"], |m| {
            require(m.is_single("?scale") && m.is_single("?zero"))?;
            m.build("(quantize ?to (reshape ?x ?shape) ?scale ?zero)")
        }),
    ]
}

/// These pay only together with the epilogues of linear layers, so they run in the same stage.
pub(super) fn product_rules() -> Vec<Rule> {
    vec![rule(
        "integer-product",
        [format!("(matmul {OPERANDS})"), format!("(convolve ?window {OPERANDS} _ _)")],
        integer_product,
    )]
}

/// Makes a scale and zero point along an axis follow that axis through `?order`.
fn transpose_coding(m: &mut Match) -> Option<()> {
    for operand in ["?scale", "?zero"] {
        if !m.is_single(operand) {
            let ones = vec![Dim::Fixed(1); m.rank("?x")? - m.rank(operand)?];
            let full = m.shaped(Op::Reshape, operand, &[&ones, m.shape(operand)?].concat())?;
            let mut moved = m.add(m.op("?order")?, &[full])?;
            // Along one axis the elements keep their order, so other rules can go on reading them.
            if let Some(tensor) = m.tensor(operand).filter(|tensor| tensor.shape().contains(&tensor.count())) {
                moved = m.constant(tensor.reshaped(&m.ty(moved)?.fixed_shape()?).ok()?)?;
            }
            m.bind(operand, moved);
        }
    }
    Some(())
}

fn integer_product(m: &mut Match) -> Option<Id> {
    let is_constant_along = |scale, from_last| {
        m.shape(scale).is_some_and(|shape| shape.iter().nth_back(from_last).is_none_or(|size| size.is(1)))
    };
    require(is_constant_along("?as", 0) && is_constant_along("?bs", 1))?;
    require(m.shape("?b")?.iter().nth_back(1)?.fixed()? <= DEEPEST && (!m.has("?window") || m.is_single("?as")))?;
    let sums = m.add(m.op("?window").unwrap_or(Op::MatmulInteger), &["?a", "?b", "?az", "?bz"])?;
    let sums = m.add(Op::Cast(DType::F32), &[sums])?;
    m.bind("?sums", sums);
    m.build("(mul ?sums (mul ?as ?bs))")
}
