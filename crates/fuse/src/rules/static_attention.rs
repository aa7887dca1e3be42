//! Attention whose queries, keys, values and probabilities the graph quantizes under given scales.

use super::attention::{attention, probabilities};
use crate::rule::{Match, Mention, Rule, require, rule};
use egg::Id;
use itertools::Itertools;
use ndarray::{ArrayD, ArrayViewD};
use qfuse_ir::infer::broadcast;
use qfuse_ir::{Code, DType, Dim, Op, Products};

const PARTS: [&str; 4] = ["q", "k", "v", "p"];
const MOST_FACTORS: usize = 1 << 24;

/// The codes of `x`, with variables named after `part`.
fn codes(part: &str, x: &str) -> String {
    format!("(quantize ?{part}type {x} ?s{part} ?{part}zero)")
}

/// The product of two quantized tensors: of their decoded values, or of their integer codes.
fn product(decoded: bool, (left, x): (&str, &str), (right, y): (&str, &str)) -> String {
    let (x, y) = (codes(left, x), codes(right, y));
    match decoded {
        true => format!("(matmul (dequantize {x} ?d{left} ?{left}offset) (dequantize {y} ?d{right} ?{right}offset))"),
        false => format!("(cast ?float (matmul-integer {x} {y} ?{left}offset ?{right}offset))"),
    }
}

pub(super) fn rules() -> Vec<Rule> {
    let spellings = [true, false].into_iter().flat_map(|decoded| {
        let outputs = probabilities(&product(decoded, ("q", "?q"), ("k", "?k")))
            .map(move |p| product(decoded, ("p", &p), ("v", "?v")));
        outputs.flat_map(|output| [format!("(mul {output} ?output)"), output])
    });
    vec![
        rule("qop-attention", spellings, fuse).mentioned(Mention::Always),
        rule("cast-as-dequantize", ["(cast ?to (quantize ?type ?x ?scale ?zero))"], |m| {
            require(m.op("?to")? == Op::Cast(DType::F32))?;
            m.bind_number("?one", 1.0)?;
            m.build("(dequantize (quantize ?type ?x ?scale ?zero) ?one _)")
        }),
    ]
}

fn code(m: &Match, part: &str) -> Option<Code> {
    let [dtype, zero, offset] = ["type", "zero", "offset"].map(|name| m.id(&*format!("?{part}{name}")));
    let (Op::Quantize(dtype), zero) = (m.op(dtype)?, m.number_or(zero, 0.0)?) else { return None };
    require(zero.fract() == 0.0 && m.number_or(offset, 0.0)? == zero)?;
    Some(Code { dtype, zero: zero as i32 }).filter(|code| code.is_valid())
}

/// The product of some constants over that of others, if it is the same number everywhere.
fn ratio(m: &Match, above: &[&str], below: &[&str]) -> Option<f32> {
    let [mut above, mut below] =
        [above, below].map(|names| names.iter().filter(|&&name| m.has(name)).map(|&name| m.id(name)).collect_vec());
    above.retain(|id| below.iter().position(|other| other == id).map(|same| below.remove(same)).is_none());
    let mut total = ArrayD::from_elem(vec![], 1f64);
    for (id, power) in above.into_iter().map(|id| (id, 1)).chain(below.into_iter().map(|id| (id, -1))) {
        let (tensor, own) = (m.tensor(id)?, total.shape().iter().map(|&size| size.into()).collect::<Vec<Dim>>());
        Dim::product(&broadcast(&own, m.shape(id)?).ok()?).size().filter(|&count| count <= MOST_FACTORS)?;
        total = &total
            * &ArrayViewD::from_shape(tensor.shape(), tensor.values::<f32>()?).ok()?.mapv(|x| f64::from(x).powi(power));
    }
    let first = *total.first()?;
    total.iter().all(|value| (value - first).abs() <= 1e-6 * first.abs()).then_some(first as f32)
}

fn fuse(m: &mut Match) -> Option<Id> {
    let codes = PARTS.into_iter().map(|part| code(m, part)).collect::<Option<Vec<_>>>();
    m.demand(codes.is_some(), "its codes are not of 8 bits with one constant zero point a tensor")?;
    // The factors after each product must come to its operands' own scales, but for one constant on the scores.
    let decodes =
        ratio(m, &["?dp", "?dv", "?output"], &["?sp", "?sv"]).is_some_and(|ratio| (ratio - 1.0).abs() <= 1e-6);
    m.demand(decodes, "its result is not decoded with the scales of its probabilities and values")?;
    let along = |scale: &str, from_last: usize| {
        m.shape(scale).is_some_and(|shape| shape.iter().nth_back(from_last).is_some_and(|size| !size.is(1)))
    };
    // Only a scale that is constant along the summed axis can be decoded after the product.
    let summed = [("?sq", "?dq", 0), ("?sk", "?dk", 1), ("?sp", "?dp", 0), ("?sv", "?dv", 1)];
    require(
        summed
            .into_iter()
            .all(|(scale, decode, axis)| m.id(scale) == m.id(decode) || !along(scale, axis) && !along(decode, axis)),
    )?;
    let scale = ratio(m, &["?dq", "?dk", "?scale", "?rescale"], &["?sq", "?sk"]);
    attention(m, Products::Static(codes?.try_into().ok()?), scale)
}
