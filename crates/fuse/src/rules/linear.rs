//! Products with constant weights, and their epilogues.

use crate::rule::{Match, Rule, require, rule};
use egg::Id;
use qfuse_ir::fused::Linear;
use qfuse_ir::{DType, Op, Tensor, Unary};

const ACTIVATIONS: [Unary; 6] = [Unary::Gelu, Unary::GeluTanh, Unary::Relu, Unary::Sigmoid, Unary::Silu, Unary::Tanh];
const OPERANDS: [&str; 8] = ["?x", "?w", "?bias", "?residual", "?xs", "?xz", "?ws", "?wz"];
/// A layer that nothing has been added to yet, and one that may have a bias.
const BARE: &str = "(linear ?how ?x ?w _ _ ?xs ?xz ?ws ?wz)";
const BIASED: &str = "(linear ?how ?x ?w ?bias _ ?xs ?xz ?ws ?wz)";

/// Builds a layer from the variables in [`OPERANDS`].
fn linear(m: &mut Match, activation: Option<Unary>) -> Option<Id> {
    require(m.is_constant("?w") && m.rank("?w")? == 2 || m.dtype("?w")? != DType::F32)?;
    for operand in ["?bias", "?ws", "?wz"] {
        let row = m.row(operand, m.width("?w")?)?;
        m.bind(operand, row);
    }
    let is_per_row = |operand| {
        m.is_single(operand)
            || m.shape(operand)
                .zip(m.shape(m.root))
                .is_some_and(|(own, x)| own.len() == x.len() && own.iter().zip(x).rev().skip(1).all(|(a, b)| a.same(b)))
    };
    require(is_per_row("?xs") && is_per_row("?xz"))?;
    m.add(Op::Linear(Linear { activation, ending: None }), &OPERANDS)
}

/// Like [`linear`], for a matched layer `?how` that has no activation yet.
fn extended(m: &mut Match, activation: Option<Unary>) -> Option<Id> {
    require(m.op("?how")? == Op::Linear(Linear::default()))?;
    linear(m, activation)
}

pub(super) fn rules() -> Vec<Rule> {
    let scales = [
        "(mul (linear ?how ?x ?w _ _ _ ?xz _ ?wz) (mul ?xs ?ws))",
        "(mul (linear ?how ?x ?w _ _ _ ?xz ?ws ?wz) ?xs)",
        "(mul (linear ?how ?x ?w _ _ ?xs ?xz _ ?wz) ?ws)",
    ];
    let parts =
        ["q", "k", "v"].map(|part| format!("(linear ?how ?x ?{part}w ?{part}bias _ ?xs ?xz ?{part}ws ?{part}wz)"));
    let mut rules = vec![
        rule("linear", ["(matmul ?x ?w)"], |m| linear(m, None)),
        rule("linear", ["(cast ?to (matmul-integer ?x ?w ?xz ?wz))"], |m| {
            require(m.op("?to")? == Op::Cast(DType::F32))?;
            linear(m, None)
        }),
        rule("linear-scale", scales, |m| require(m.is_constant("?ws")).and_then(|()| extended(m, None))),
        rule("linear-bias", [format!("(add {BARE} ?bias)")], |m| extended(m, None)),
        rule("linear-residual", [format!("(add {BIASED} ?residual)")], |m| {
            require(m.same_shape("?residual", m.root))?;
            m.add(m.op("?how")?, &OPERANDS)
        }),
        // Gemm takes matrices only, so exporters flatten the tokens around it.
        rule("linear-over-tokens", ["(reshape (linear ?how (reshape ?x ?flat) ?w ?bias _ _ _ _ _) ?shape)"], |m| {
            require(m.width("?x")? == m.shape("?w")?[0].size()?)?;
            m.add(m.op("?how")?, &OPERANDS).filter(|&layer| m.same_shape(layer, m.root))
        }),
        rule("merge-qkv", [format!("(attention ?attention {} ?mask ?sq ?sk ?sv ?sp)", parts.join(" "))], merge_qkv),
    ];
    rules.extend(ACTIVATIONS.map(|activation| {
        let spelling = format!("({} {BIASED})", Op::Unary(activation).name());
        rule("linear-activation", [spelling], move |m| extended(m, Some(activation)))
    }));
    rules
}

/// One product with the three weights side by side, of which the attention reads its columns.
fn merge_qkv(m: &mut Match) -> Option<Id> {
    let (Op::Attention(mut attention), Op::Linear(_)) = (m.op("?attention")?, m.op("?how")?) else { return None };
    let parts = |m: &Match, operand: &str| ["q", "k", "v"].map(|part| m.id(&*format!("?{part}{operand}")));
    let (weights, mut widths) = (parts(m, "w"), vec![]);
    for (view, weights) in attention.views.iter_mut().zip(weights) {
        view.heads.as_mut()?.first_column += widths.iter().sum::<usize>();
        widths.push(m.width(weights)?);
    }
    require(weights.iter().all(|&weights| m.is_constant(weights) && m.rank(weights) == Some(2)))?;
    let joined = m.add(Op::Concat(1), &weights)?;
    m.bind("?w", joined);
    for operand in ["bias", "ws", "wz"] {
        let mut rows = parts(m, operand);
        if rows.iter().any(|&row| m.has(row)) {
            for (row, &width) in rows.iter_mut().zip(&widths).filter(|_| operand == "bias") {
                *row = if m.has(*row) { *row } else { m.constant(Tensor::vector(vec![0f32; width]))? };
            }
            let joined = m.add(Op::Concat(0), &rows)?;
            m.bind(&format!("?{operand}"), joined);
        }
    }
    let merged = m.add(m.op("?how")?, &OPERANDS)?;
    ["?q", "?k", "?v"].into_iter().for_each(|operand| m.bind(operand, merged));
    m.add(Op::Attention(attention), &super::attention::OPERANDS)
}
