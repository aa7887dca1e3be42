//! f16 and bf16. Kernels work in f32, so these rules take the casts around them in.

use super::norm::{self, OPERANDS};
use crate::rule::{Match, Rule, require, rule};
use egg::Id;
use qfuse_ir::fused::Norm;
use qfuse_ir::{DType, Op};

const NORM: &str = "(norm ?how ?a ?b ?c ?weight ?shift)";

/// An attention in half precision keeps its scores and probabilities in f32, as accelerators' kernels do.
pub(super) fn attention_rules() -> Vec<Rule> {
    let product = "(cast ?narrow (matmul ?q ?k))";
    let scaled = [product.into(), format!("(mul {product} ?factor)"), format!("(div {product} ?divisor)")];
    let masked = scaled
        .into_iter()
        .flat_map(|scores| [format!("(add {scores} ?mask)"), format!("(add ?mask {scores})"), scores]);
    let weights = masked.map(|scores| format!("(cast ?narrow (softmax (cast ?wide {scores})))"));
    let weights = weights.flat_map(|p| [format!("(where (is-nan {p}) ?undefined {p})"), p]);
    let spellings = weights.map(|p| format!("(cast ?narrow (matmul (cast ?wide {p}) ?v))"));
    vec![rule("half-attention", spellings, |m| {
        require(m.dtype(m.root)?.is_half())?;
        m.bind_number("?scale", m.number_or("?factor", 1.0)? / m.number_or("?divisor", 1.0)?)?;
        let scores = "(mul (matmul ?q ?k) ?scale)";
        let mut p = if m.has("?mask") {
            format!("(softmax (add {scores} (cast ?wide ?mask)))")
        } else {
            format!("(softmax {scores})")
        };
        if m.has("?undefined") {
            m.bind_number("?zero", m.number("?undefined")?)?;
            p = format!("(where (is-nan {p}) ?zero {p})");
        }
        m.build(&format!("(cast ?narrow (matmul {p} ?v))"))
    })]
}

/// Widens before moving elements and narrows after, which leaves the moves next to the attention that can absorb them.
pub(super) fn moving_casts() -> Vec<Rule> {
    let swap = |from: &str, to: &'static str, half: &'static str| {
        rule("move-casts", [from], move |m| {
            let (narrow, wide) = if half == "?x" { (m.id("?x"), m.root) } else { (m.root, m.id("?x")) };
            require(m.dtype(narrow)?.is_half() && m.dtype(wide)? == DType::F32)?;
            m.build(to)
        })
    };
    vec![
        swap("(cast ?to (transpose ?order ?x))", "(transpose ?order (cast ?to ?x))", "?x"),
        swap("(cast ?to (reshape ?x ?shape))", "(reshape (cast ?to ?x) ?shape)", "?x"),
        swap("(cast ?to (expand ?x ?shape))", "(expand (cast ?to ?x) ?shape)", "?x"),
        swap("(transpose ?order (cast ?to ?x))", "(cast ?to (transpose ?order ?x))", "the result"),
        swap("(reshape (cast ?to ?x) ?shape)", "(cast ?to (reshape ?x ?shape))", "the result"),
    ]
}

pub(super) fn norm_rules() -> Vec<Rule> {
    let terms = ["?a", "?b", "?c"].map(|term| NORM.replace(term, &format!("(cast ?to {term})")));
    vec![
        rule("norm-casts", ["(normalize ?how (cast ?to ?a) ?weight ?shift)"], |m| {
            Some(norm::of_terms(m, m.dtype("?a")?)?[0])
        }),
        rule("norm-casts", terms, |m| {
            let Op::Norm(how) = m.op("?how")? else { return None };
            require(m.op("?to")? == Op::Cast(how.sum))?;
            m.add(Op::Norm(how), &OPERANDS)
        }),
        rule("norm-casts", [format!("(cast ?to (get0 {NORM}))")], rounded),
        rule("norm-casts", [format!("(cast ?to (get2 {NORM}))")], |m| m.build(&format!("(get0 {NORM})"))),
    ]
}

fn rounded(m: &mut Match) -> Option<Id> {
    let (Op::Norm(how), rounding) = (m.op("?how")?, m.dtype(m.root)?) else { return None };
    require(how.rounding == DType::F32 && rounding.is_half())?;
    let (sum, norm) = (m.build(&format!("(get1 {NORM})"))?, m.add(Op::Norm(Norm { rounding, ..how }), &OPERANDS)?);
    let results = m.results(norm);
    m.equate(sum, results[1]).and(Some(results[2]))
}
