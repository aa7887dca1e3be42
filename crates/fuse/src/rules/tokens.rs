//! Symmetric per-token int8, spelled out, and the row kernels that end in it.

use crate::rule::{Match, Mention, Rule, require, rule};
use egg::Id;
use itertools::Itertools;
use qfuse_ir::fused::{Ending, Norm};
use qfuse_ir::{DType, NormKind, Op, Reduction};

const LARGEST: &str = "(reduce ?max (abs ?u))";
const SCALE: &str = "(mul (reduce ?max (abs ?u)) ?step)";

pub(super) fn rules() -> Vec<Rule> {
    let divisors = [
        SCALE.into(),
        format!("(where (equal {SCALE} ?nothing) ?instead {SCALE})"),
        format!("(where (equal {LARGEST} ?nothing) ?instead {SCALE})"),
        format!("(where (less ?nothing {SCALE}) {SCALE} ?instead)"),
        format!("(max {SCALE} ?tiny)"),
    ];
    let quotients =
        divisors.iter().flat_map(|divisor| [format!("(div ?u {divisor})"), format!("(mul ?u (reciprocal {divisor}))")]);
    let codes = quotients.flat_map(|quotient| {
        let clipped =
            |x: &str| [format!("(min (max {x} ?low) ?high)"), format!("(max (min {x} ?high) ?low)"), x.into()];
        let rounded = clipped(&format!("(round {quotient})"))
            .into_iter()
            .chain(clipped(&quotient).map(|x| format!("(round {x})")));
        rounded
            .map(|x| format!("(cast ?to {x})"))
            .chain(clipped(&quotient).map(|x| format!("(quantize ?to {x} ?unit _)")))
    });
    let spellings = codes.chain(divisors.iter().map(|divisor| format!("(quantize ?to ?u {divisor} _)"))).unique();
    vec![
        rule("token-int8", spellings, per_token).mentioned(Mention::Always),
        rule("token-smoothing", ["(quantize-symmetric (mul ?x ?smoothing) _)"], |m| {
            let operands = [m.id("?x"), m.row("?smoothing", m.width("?x")?)?];
            m.add(Op::QuantizeSymmetric, &operands)
        }),
    ]
}

fn per_token(m: &mut Match) -> Option<Id> {
    let Op::Reduce { reduction: Reduction::Max, axes } = m.op("?max")? else { return None };
    require(m.dtype(m.root)? == DType::I8 && m.dtype("?u")? == DType::F32 && m.number_or("?unit", 1.0)? == 1.0)?;
    m.demand(axes.start + 1 == m.rank("?u")?, "its maximum is not over the last axis alone")?;
    // No code lies beyond ±127, so wider limits change nothing. A guard may only matter for rows of zeros.
    let limits = m.is_near("?step", 1.0 / 127.0)
        && m.number_or("?low", -127.0)? <= -127.0
        && m.number_or("?high", 127.0)? >= 127.0;
    m.demand(limits, "its codes do not run from -127 to 127")?;
    let guards = m.number_or("?nothing", 0.0)? == 0.0 && m.number_or("?tiny", 0.0)? <= f32::MIN_POSITIVE;
    m.demand(guards, "its guard changes the scale of rows that are not zero")?;
    let (quantizer, scale) = (m.add(Op::QuantizeSymmetric, &["?u"])?, m.build(SCALE)?);
    let results = m.results(quantizer);
    m.equate(scale, results[1]).and(Some(results[0]))
}

/// The results of a row kernel of the terms `?x` and `?y`.
fn row_kernel(m: &mut Match, kind: NormKind) -> Option<Vec<Id>> {
    let sum = m.dtype("?x")?;
    let rounding = if kind == NormKind::SiluMul { sum } else { DType::F32 };
    let kernel = m.add(Op::Norm(Norm { kind, epsilon: 0.0.into(), sum, rounding, ending: None }), &["?x", "?y"])?;
    Some(m.results(kernel))
}

/// A rule that offers a row kernel for what a quantizer reads, so that the quantizer can become its ending.
fn under_quantizer(name: &'static str, quantizer: &str, read: &'static str, kind: NormKind) -> Rule {
    rule(name, [quantizer.replace("{}", read)], move |m| {
        require(!m.has("?y") || m.same_shape("?x", "?y"))?;
        let (before, after) = (m.build(read)?, row_kernel(m, kind)?[0]);
        m.equate(before, after).and(Some(m.root))
    })
}

pub(super) fn row_rules() -> Vec<Rule> {
    let (gates, values) = ("(slice ?along ?x ?start ?middle)", "(slice ?along ?x ?middle ?end)");
    let gated = [format!("(silu {gates})"), format!("(cast ?narrow (silu (cast ?wide {gates})))")];
    let branch = |index| format!("(norm ?how ?a ?b ?c ?weight{index} ?shift{index} ?smoothing{index})");
    vec![
        under_quantizer("norm-casts", "(quantize-symmetric {} ?smoothing)", "(cast ?to ?x)", NormKind::Identity),
        under_quantizer("softmax-requantize", "(quantize ?to {} ?scale ?zero)", "(softmax ?x)", NormKind::Softmax),
        under_quantizer("add-requantize", "(quantize ?to {} ?scale ?zero)", "(add ?x ?y)", NormKind::Identity),
        rule("silu-mul", gated.map(|gate| format!("(mul {gate} {values})")), |m| {
            let (width, half) = (m.width("?x")?, m.width(m.root)?);
            require(m.op("?along")? == Op::Slice { axis: m.rank("?x")? - 1, step: 1 } && width == 2 * half)?;
            require(m.index("?start")? == 0 && m.index("?middle")? == half && m.index("?end")? >= width)?;
            require(m.op("?wide").is_none_or(|wide| wide == Op::Cast(DType::F32)))?;
            Some(row_kernel(m, NormKind::SiluMul)?[if m.dtype("?x")? == DType::F32 { 0 } else { 2 }])
        }),
        rule("twin-norm", [format!("{} & {}", branch(0), branch(1))], move |m| {
            let (Op::Norm(how), first, second) = (m.op("?how")?, m.build(&branch(0))?, m.build(&branch(1))?) else {
                return None;
            };
            require(how.ending == Some(Ending::Symmetric) && first < second)?;
            let operands =
                ["?a", "?b", "?c", "?weight0", "?shift0", "?smoothing0", "?weight1", "?shift1", "?smoothing1"];
            let twin = m.add(Op::TwinNorm(Norm { ending: None, ..how }), &operands)?;
            let (first, second) = (m.results(first), m.results(second));
            let before = [first[1], first[3], first[4], second[3], second[4]];
            before.into_iter().zip(m.results(twin)).try_for_each(|(before, after)| m.equate(before, after))?;
            Some(m.root)
        }),
    ]
}
