//! Attention in float, and the masks on its scores.

use crate::rule::{Match, Mention, Rule, require, rule};
use egg::Id;
use qfuse_ir::fused::{Attention, View};
use qfuse_ir::{Bend, Code, Op, Products};

pub(super) const OPERANDS: [&str; 8] = ["?q", "?k", "?v", "?mask", "?sq", "?sk", "?sv", "?sp"];
/// Adding this or less to any ordinary score gives it back, so filling with it is the same as adding it.
pub(crate) const ABSORBING: f32 = -1e38;

fn scaled(product: &str) -> Vec<String> {
    let times = |x: &str, factor: &str| format!("(mul {x} ?{factor})");
    let rounded = format!("(dequantize (quantize ?ztype {product} ?zscale ?zzero) ?zscale ?zzero)");
    let plain = [product.into(), times(product, "scale"), times(&times(product, "scale"), "rescale")];
    let capped = plain.iter().map(|scores| times(&format!("(tanh {scores})"), "cap"));
    capped.chain([times(&rounded, "after"), rounded]).chain(plain.clone()).collect()
}

/// What happens to the scores before the mask, and the factor that goes in front of it.
fn bend(m: &Match) -> Option<(Option<Bend>, f32)> {
    let Some(Op::Quantize(dtype)) = m.op("?ztype") else {
        return Some((if m.has("?cap") { Some(Bend::Tanh { factor: m.number("?cap")?.into() }) } else { None }, 1.0));
    };
    let (code, scale) = (Code { dtype, zero: m.number_or("?zzero", 0.0)? as i32 }, m.number("?zscale")?);
    Some((Some(Bend::Round { code, factor: (scale * m.number_or("?after", 1.0)?).into() }), scale.recip()))
}

/// Every spelling of the probabilities that come from a product of queries and keys.
pub(super) fn probabilities(product: &str) -> impl Iterator<Item = String> + use<> {
    let masked = scaled(product).into_iter().flat_map(|scores| [format!("(add {scores} ?mask)"), scores]);
    masked.map(|scores| format!("(softmax {scores})")).flat_map(|p| [format!("(where (is-nan {p}) ?undefined {p})"), p])
}

pub(super) fn rules() -> Vec<Rule> {
    let spellings = probabilities("(matmul ?q ?k)").map(|p| format!("(matmul {p} ?v)"));
    let float = rule("attention", spellings, |m| {
        let scale = m.number_or("?scale", 1.0).zip(m.number_or("?rescale", 1.0)).map(|(a, b)| a * b);
        attention(m, Products::Float, scale)
    });
    [float.mentioned(Mention::Always)].into_iter().chain(masks()).collect()
}

/// Brings the ways of masking scores to one sum.
fn masks() -> Vec<Rule> {
    let filled = |spelling: &str, mask: &'static str| {
        let spellings = [format!("(softmax {spelling})"), format!("(softmax (add {spelling} ?more))")];
        rule("mask-as-sum", spellings, move |m| {
            require(m.number("?fill")? <= ABSORBING)?;
            m.bind_number("?zero", 0.0)?;
            let mask = if m.has("?more") { format!("(add {mask} ?more)") } else { mask.into() };
            m.build(&format!("(softmax (add ?scores {mask}))"))
        })
    };
    let mut rules = vec![
        filled("(where ?hidden ?fill ?scores)", "(where ?hidden ?fill ?zero)"),
        filled("(where ?shown ?scores ?fill)", "(where ?shown ?zero ?fill)"),
    ];
    rules.extend(scaled("(matmul ?q ?k)").into_iter().map(|scores| {
        let spelling = format!("(softmax (add (add {scores} ?bias) ?mask))");
        rule("mask-as-sum", [spelling], move |m| m.build(&format!("(softmax (add {scores} (add ?bias ?mask)))")))
    }));
    rules
}

/// Builds an attention from the variables in [`OPERANDS`].
pub(super) fn attention(m: &mut Match, products: Products, scale: Option<f32>) -> Option<Id> {
    let scaling = bend(m).zip(scale).map(|((bend, factor), scale)| (bend, factor * scale));
    let is_given = |factor: &str| !m.has(factor) || m.number(factor).is_some();
    let varying = ["?scale", "?rescale", "?cap"].into_iter().find(|factor| !is_given(factor));
    let why = "is not one constant; scale the queries instead";
    m.demand(
        scaling.is_some(),
        varying.map_or(format!("the scale of its scores {why}"), |x| format!("the scale {x} {why}")),
    )?;
    let (bend, scale) = scaling?;
    m.demand(
        m.number_or("?undefined", 0.0) == Some(0.0),
        "undefined rows are set to ?undefined and only zero can fuse",
    )?;
    let [q, k, v] = ["?q", "?k", "?v"].map(|operand| m.rank(operand).map(View::whole));
    let zero_undefined_rows = m.has("?undefined");
    let how = Attention {
        scale: scale.into(),
        bend,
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
    m.demand(!widens, "its mask ?mask has more queries or keys than its scores")?;
    m.add(Op::Attention(how), &OPERANDS)
}
