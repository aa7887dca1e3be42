//! LayerNorm and RMSNorm, and the sums in front of them.

use crate::rule::{Match, Mention, Rule, require, rule};
use egg::Id;
use qfuse_ir::fused::Norm;
use qfuse_ir::{DType, NormKind, Op, Reduction};

pub(super) const OPERANDS: [&str; 5] = ["?a", "?b", "?c", "?weight", "?shift"];

fn spelled_out(name: &'static str, kind: NormKind, centred: &str) -> Rule {
    let spelling = format!("(div {centred} (sqrt (add (reduce ?mean (mul {centred} {centred})) ?epsilon)))");
    rule(name, [spelling], move |m| {
        let (Op::Reduce { reduction: Reduction::Mean, axes }, rank) = (m.op("?mean")?, m.rank("?x")?) else {
            return None;
        };
        m.demand(axes.start + 1 == rank, "its mean is not over the last axis alone; put the normalized axis last")?;
        let epsilon = m.number("?epsilon");
        m.demand(epsilon.is_some(), "its epsilon ?epsilon is not one constant; export it as a number")?;
        m.add(Op::Normalize { kind, epsilon: epsilon?.into() }, &["?x"])
    })
    .mentioned(Mention::Always)
}

pub(super) fn rules() -> Vec<Rule> {
    vec![
        spelled_out("layer-norm", NormKind::Layer, "(sub ?x (reduce ?mean ?x))"),
        spelled_out("rms-norm", NormKind::Rms, "?x"),
        rule("norm-weight", ["(mul (normalize ?how ?x _ _) ?weight)"], |m| with_row(m, "?weight")),
        rule("norm-shift", ["(add (normalize ?how ?x ?weight _) ?shift)"], |m| with_row(m, "?shift")),
    ]
}

fn with_row(m: &mut Match, operand: &str) -> Option<Id> {
    let row = m.row(operand, m.width("?x")?)?;
    m.bind(operand, row);
    m.build("(normalize ?how ?x ?weight ?shift)")
}

/// The results of the kernel that a plain norm and its terms `?a`, `?b` and `?c` make, adding in `sum`.
pub(super) fn of_terms(m: &mut Match, sum: DType) -> Option<Vec<Id>> {
    let Op::Normalize { kind, epsilon } = m.op("?how")? else { return None };
    let norm = m.add(Op::Norm(Norm { sum, ..Norm::in_f32(kind, epsilon) }), &OPERANDS)?;
    Some(m.results(norm))
}

pub(super) fn residual_rules() -> Vec<Rule> {
    let with_sum = |sum: &'static str| {
        let spellings =
            [sum.into(), format!("(cast ?wide {sum})")].map(|x| format!("(normalize ?how {x} ?weight ?shift)"));
        rule("residual-norm", spellings, move |m| {
            let width = m.shape(m.root)?.last()?;
            let is_whole_row =
                |term| !m.has(term) || m.shape(term).and_then(<[_]>::last).is_some_and(|own| own.same(width));
            require(["?a", "?b", "?c"].into_iter().all(is_whole_row))?;
            let (results, sum) = (of_terms(m, m.dtype("?a")?)?, m.build(sum)?);
            m.equate(sum, results[1])?;
            Some(results[0])
        })
    };
    vec![with_sum("(add ?a ?b)"), with_sum("(add (add ?a ?b) ?c)")]
}
