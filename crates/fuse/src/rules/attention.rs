//! Attention, in float and under static 8-bit scales.

use crate::rule::{Match, Mention, Rule, require, rule};
use egg::Id;
use itertools::Itertools;
use qfuse_ir::fused::{Attention, View};
use qfuse_ir::{Affine, DType, Op, Products};

/// Adding this or less to any ordinary score gives it back, so filling with it is the same as adding it.
const ABSORBING: f32 = -1e38;

fn scaled(product: &str) -> [String; 3] {
    [product.into(), format!("(mul {product} ?scale)"), format!("(mul (mul {product} ?scale) ?rescale)")]
}

/// Every spelling of the probabilities that come from a product of queries and keys.
fn probabilities(product: &str) -> impl Iterator<Item = String> + use<> {
    let masked = scaled(product).into_iter().flat_map(|scores| [format!("(add {scores} ?mask)"), scores]);
    masked.map(|scores| format!("(softmax {scores})")).flat_map(|p| [format!("(where (is-nan {p}) ?undefined {p})"), p])
}

/// The codes of `x`, with variables named after `part`.
fn codes(part: &str, x: &str) -> String {
    format!("(quantize ?{part}type {x} ?{part}scale ?{part}zero)")
}

fn decoded(part: &str, x: &str) -> String {
    format!("(dequantize {} ?{part}scale ?{part}offset)", codes(part, x))
}

fn integer_product(left: &str, x: &str, right: &str, y: &str) -> String {
    format!("(cast ?float (matmul-integer {} {} ?{left}offset ?{right}offset))", codes(left, x), codes(right, y))
}

pub(super) fn rules() -> Vec<Rule> {
    let float = probabilities("(matmul ?q ?k)").map(|p| format!("(matmul {p} ?v)"));
    let qdq = probabilities(&format!("(matmul {} {})", decoded("q", "?q"), decoded("k", "?k")))
        .map(|p| format!("(matmul {} {})", decoded("p", &p), decoded("v", "?v")));
    let qop = probabilities(&integer_product("q", "?q", "k", "?k"))
        .map(|p| format!("(mul {} ?output)", integer_product("p", &p, "v", "?v")));
    let mut rules = vec![
        rule("attention", float, |m| attention(m, Products::Float, 1.0)).mentioned(Mention::Always),
        rule("qop-attention", qdq, |m| static_products(m).and_then(|products| attention(m, products, 1.0)))
            .mentioned(Mention::Always),
        rule("qop-attention", qop, |m| {
            let products @ Products::Static { query, key, value, probability } = static_products(m)? else {
                return None;
            };
            let matches_scales = m.is_near("?output", probability.scale.0 * value.scale.0);
            m.demand(matches_scales, "its last factor is not the product of the scales of probabilities and values")?;
            attention(m, products, (query.scale.0 * key.scale.0).recip())
        })
        .mentioned(Mention::Always),
    ];
    rules.extend(masks());
    rules
}

/// Brings the ways of masking scores to one sum.
fn masks() -> Vec<Rule> {
    let filled = |spelling: &str, mask: &'static str| {
        let spellings = [format!("(softmax {spelling})"), format!("(softmax (add {spelling} ?more))")];
        rule("mask-as-sum", spellings, move |m| {
            require(m.number("?fill")? <= ABSORBING)?;
            let zero = m.scalar(0.0)?;
            m.bind("?zero", zero);
            let mask = if m.has("?more") { format!("(add {mask} ?more)") } else { mask.into() };
            m.build(&format!("(softmax (add ?scores {mask}))"))
        })
    };
    let mut rules = vec![
        filled("(where ?hidden ?fill ?scores)", "(where ?hidden ?fill ?zero)"),
        filled("(where ?shown ?scores ?fill)", "(where ?shown ?zero ?fill)"),
    ];
    rules.extend(scaled("(matmul ?q ?k)").map(|scores| {
        let spelling = format!("(softmax (add (add {scores} ?bias) ?mask))");
        rule("mask-as-sum", [spelling], move |m| m.build(&format!("(softmax (add {scores} (add ?bias ?mask)))")))
    }));
    rules
}

fn static_products(m: &mut Match) -> Option<Products> {
    let coding = |part: &str| {
        let [dtype, scale, zero, offset] =
            ["type", "scale", "zero", "offset"].map(|name| m.id(&*format!("?{part}{name}")));
        let (Op::Quantize(dtype), scale, zero) = (m.op(dtype)?, m.number(scale)?, m.number_or(zero, 0.0)?) else {
            return None;
        };
        require(dtype.is_byte_integer() && scale.is_normal() && m.number_or(offset, 0.0)? == zero)?;
        Some(Affine { scale: scale.into(), zero: zero as i32, signed: dtype == DType::I8 })
    };
    let codings = ["q", "k", "v", "p"].into_iter().map(coding).collect::<Option<Vec<_>>>();
    m.demand(codings.is_some(), "its codes are not 8-bit integers with one constant scale and zero point a tensor")?;
    let (query, key, value, probability) = codings?.into_iter().collect_tuple()?;
    Some(Products::Static { query, key, value, probability })
}

fn attention(m: &mut Match, products: Products, factor: f32) -> Option<Id> {
    let scale = m.number_or("?scale", 1.0).zip(m.number_or("?rescale", 1.0)).map(|(a, b)| a * b * factor);
    m.demand(scale.is_some(), "the scale of its scores is not one constant")?;
    m.demand(m.number_or("?undefined", 0.0) == Some(0.0), "undefined rows are not replaced by zero")?;
    let [q, k, v] = ["?q", "?k", "?v"].map(|operand| m.rank(operand).map(View::whole));
    let zero_undefined_rows = m.has("?undefined");
    let how = Attention {
        scale: scale?.into(),
        products,
        views: [q?, k?, v?],
        merge_heads: false,
        zero_undefined_rows,
        ending: None,
    };
    // The mask may repeat along queries and keys, but must not be what gives the scores more of either.
    let (queries, keys) = (m.shape("?q")?.iter().nth_back(1)?, m.shape("?k")?.last()?);
    let widens = m
        .shape("?mask")
        .unwrap_or_default()
        .iter()
        .rev()
        .zip([keys, queries])
        .any(|(own, size)| size.is(1) && !own.is(1));
    m.demand(!widens, "its mask has more queries or keys than its scores")?;
    m.add(Op::Attention(how), &["?q", "?k", "?v", "?mask"])
}
