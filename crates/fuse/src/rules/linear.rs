//! Products and convolutions with constant weights, and their epilogues.

use crate::rule::{Match, Rule, require, rule};
use egg::Id;
use itertools::Itertools;
use qfuse_ir::fused::{Form, Linear, Norm};
use qfuse_ir::{Binary, DType, NormKind, Op, Tensor, Unary};

const ACTIVATIONS: [Unary; 6] = [Unary::Gelu, Unary::GeluTanh, Unary::Relu, Unary::Sigmoid, Unary::Silu, Unary::Tanh];
const OPERANDS: [&str; 8] = ["?x", "?w", "?bias", "?residual", "?xs", "?xz", "?ws", "?wz"];
/// A layer that nothing has been added to yet, and one that may have a bias.
const BARE: &str = "(linear ?how ?x ?w _ _ ?xs ?xz ?ws ?wz)";
const BIASED: &str = "(linear ?how ?x ?w ?bias _ ?xs ?xz ?ws ?wz)";

/// Builds a layer from the variables in [`OPERANDS`].
fn linear(m: &mut Match, how: Linear) -> Option<Id> {
    require(m.is_constant("?w") && m.rank("?w")? == 2 || m.dtype("?w")? != DType::F32)?;
    for operand in &["?bias", "?ws", "?wz"][..if how.form == Form::Blocks { 1 } else { 3 }] {
        let row = m.row(*operand, m.width("?w")?)?;
        m.bind(operand, row);
    }
    m.add(Op::Linear(how), &OPERANDS)
}

/// The matched layer `?how`, if it has no activation yet.
fn unactivated(m: &Match) -> Option<Linear> {
    let Op::Linear(how) = m.op("?how")? else { return None };
    (how == Linear { form: how.form, ..Linear::default() }).then_some(how)
}

fn product(m: &mut Match) -> Option<Id> {
    require(m.dtype(m.root)? == DType::F32)?;
    let form = if let Some(Op::Convolve(convolution)) = m.op("?window") {
        Form::Convolution(convolution)
    } else {
        Form::Matrix
    };
    linear(m, Linear { form, ..Linear::default() })
}

pub(super) fn rules() -> Vec<Rule> {
    let products = [
        "(matmul ?x ?w)",
        "(convolve ?window ?x ?w _ _)",
        "(cast ?to (matmul-integer ?x ?w ?xz ?wz))",
        "(cast ?to (convolve ?window ?x ?w ?xz ?wz))",
    ];
    let scales = [
        "(mul (linear ?how ?x ?w _ _ _ ?xz _ ?wz) (mul ?xs ?ws))",
        "(mul (linear ?how ?x ?w _ _ _ ?xz ?ws ?wz) ?xs)",
        "(mul (linear ?how ?x ?w _ _ ?xs ?xz _ ?wz) ?ws)",
    ];
    let blocks = "(matmul (reshape (dequantize ?x ?xs _) ?rows) (reshape (dequantize ?w ?ws ?wz) ?columns))";
    let projections = ["q", "k", "v"].map(|name| [part(name), with_heads(name)]).into_iter().multi_cartesian_product();
    let attentions = projections.map(|qkv| format!("(attention ?attention {} ?mask ?sq ?sk ?sv ?sp)", qkv.join(" ")));
    let mut rules = vec![
        rule("linear", products, product),
        rule("linear-blocks", [blocks], |m| {
            require(m.is_constant("?w") && m.rank("?x")? == m.rank(m.root)? + 1)?;
            linear(m, Linear { form: Form::Blocks, ..Linear::default() })
        }),
        rule("linear-scale", scales, |m| require(m.is_constant("?ws")).and_then(|()| linear(m, unactivated(m)?))),
        rule("linear-bias", [format!("(add {BARE} ?bias)")], |m| linear(m, unactivated(m)?)),
        // As batch normalization leaves them.
        rule("linear-fold", ["(mul (linear ?how ?x ?w ?bias _ _ _ _ _) ?factor)"], |m| {
            let (how, factor) = (unactivated(m)?, m.row("?factor", m.width("?w")?).filter(|&row| m.is_constant(row))?);
            require(m.is_constant("?bias") && m.dtype("?w")? == DType::F32)?;
            for operand in ["?w", "?bias"].into_iter().filter(|&operand| m.has(operand)).collect::<Vec<_>>() {
                let scaled = m.add(Op::Binary(Binary::Mul), &[m.id(operand), factor])?;
                m.bind(operand, scaled);
            }
            linear(m, how)
        }),
        rule("linear-fold", [format!("(add {BIASED} ?shift)")], |m| {
            let sum = m.build("(add ?bias ?shift)").filter(|&sum| m.is_constant(sum))?;
            m.bind("?bias", sum);
            linear(m, unactivated(m)?)
        }),
        rule("linear-residual", [format!("(add {BIASED} ?residual)")], |m| {
            require(m.same_shape("?residual", m.root))?;
            m.add(m.op("?how")?, &OPERANDS)
        }),
        // Gemm takes matrices only, so exporters flatten the tokens around it.
        rule("linear-over-tokens", ["(reshape (linear ?how (reshape ?x ?flat) ?w ?bias _ _ _ _ _) ?shape)"], |m| {
            let Op::Linear(how @ Linear { form: Form::Matrix, .. }) = m.op("?how")? else { return None };
            require(m.rank("?w")? == 2 && m.width("?x")? == m.shape("?w")?[0].size()?)?;
            m.add(Op::Linear(how), &OPERANDS).filter(|&layer| m.same_shape(layer, m.root))
        }),
        rule("merge-qkv", attentions, merge_qkv),
        rule("merge-gate", [format!("(mul (silu {}) {})", part("gate"), part("up"))], |m| {
            require(m.width("?gatew")? == m.width("?upw")?)?;
            let merged = side_by_side(m, &["gate", "up"])?;
            let gated = m.add(Op::Norm(Norm::in_f32(NormKind::SiluMul, 0.0.into())), &[merged])?;
            Some(m.results(gated)[0])
        }),
    ];
    for activation in ACTIVATIONS {
        let spelling = format!("({} (linear ?how {}))", Op::Unary(activation).name(), OPERANDS.join(" "));
        rules.push(rule("linear-activation", [spelling], move |m| {
            let Op::Linear(mut how) = m.op("?how")? else { return None };
            let place = if m.has("?residual") { &mut how.last_activation } else { &mut how.activation };
            require(place.replace(activation).is_none())?;
            m.add(Op::Linear(how), &OPERANDS)
        }));
    }
    rules
}

/// One product with the weights of several layers `?how` side by side. Their variables are named after `parts`.
fn side_by_side(m: &mut Match, parts: &[&str]) -> Option<Id> {
    let how = unactivated(m).filter(|how| matches!(how.form, Form::Matrix | Form::Blocks))?;
    let each =
        |m: &Match, operand: &str| parts.iter().map(|part| m.id(&*format!("?{part}{operand}"))).collect::<Vec<_>>();
    let weights = each(m, "w");
    require(weights.iter().all(|&weights| m.is_constant(weights)))?;
    for operand in ["w", "bias", "ws", "wz"] {
        let mut pieces = each(m, operand);
        if let Some(rank) = pieces.iter().find_map(|&piece| m.rank(piece)) {
            for (piece, &weights) in pieces.iter_mut().zip(&weights).filter(|_| operand == "bias") {
                *piece =
                    if m.has(*piece) { *piece } else { m.constant(Tensor::vector(vec![0f32; m.width(weights)?]))? };
            }
            let joined = m.add(Op::Concat(rank - 1), &pieces)?;
            m.bind(&format!("?{operand}"), joined);
        }
    }
    m.add(Op::Linear(how), &OPERANDS)
}

/// The attention, and any rotation or cache in front of it, reads its columns of the one product.
fn merge_qkv(m: &mut Match) -> Option<Id> {
    const PARTS: [&str; 3] = ["q", "k", "v"];
    let (Op::Attention(mut attention), mut before) = (m.op("?attention")?, 0) else { return None };
    let mut rotations = PARTS.map(|name| m.op(&*format!("?{name}view")));
    for ((view, rotation), name) in attention.views.iter_mut().zip(&mut rotations).zip(PARTS) {
        let heads = if let Some(Op::Heads(own)) = rotation { own } else { view }.heads.as_mut()?;
        // A product with more columns is merged already.
        require(heads.count * heads.width == m.width(&*format!("?{name}w"))?)?;
        heads.first_column += before;
        before += heads.count * heads.width;
    }
    let merged = side_by_side(m, &PARTS)?;
    for (rotation, name) in rotations.into_iter().zip(PARTS) {
        let mut source = merged;
        if let Some(rotation) = rotation {
            let [cos, sin, past] = ["cos", "sin", "past"].map(|operand| m.id(&*format!("?{name}{operand}")));
            let separate = m.build(&with_heads(name))?;
            source = m.add(rotation, &[merged, cos, sin, past])?;
            m.equate(separate, source)?;
            m.together.push(source);
        }
        m.bind(&format!("?{name}"), source);
    }
    let attention = m.add(Op::Attention(attention), &super::attention::OPERANDS)?;
    m.together.push(attention);
    Some(attention)
}

/// One of several layers `?how` on one input, with its variables named after it.
fn part(name: &str) -> String {
    format!("(linear ?how ?x ?{name}w ?{name}bias _ ?xs ?xz ?{name}ws ?{name}wz)")
}

fn with_heads(name: &str) -> String {
    format!("(heads ?{name}view {} ?{name}cos ?{name}sin ?{name}past)", part(name))
}
