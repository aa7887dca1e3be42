//! Fuses a quantizer into the kernel that makes its input.

use super::{borrowed, norm, variables};
use crate::rule::{Match, Rule, require, rule};
use egg::Id;
use qfuse_ir::Op;
use qfuse_ir::fused::Ending;

/// The name of the rule, the name of the operator and its number of operands.
const PRODUCERS: [(&str, &str, usize); 4] = [
    ("residual-norm-int8", "norm", 5),
    ("residual-norm-int8", "embed", 14),
    ("linear-requantize", "linear", 8),
    ("attention-requantize", "attention", 4),
];

pub(super) fn rules() -> Vec<Rule> {
    let mut rules =
        vec![rule("residual-norm-int8", ["(normalize ?how ?a ?weight ?shift)"], |m| Some(norm::of_terms(m)?[0]))];
    for (name, producer, arity) in PRODUCERS {
        let operands = variables("x", arity);
        let body = format!("({producer} ?how {})", operands.join(" "));
        let x = if name == "residual-norm-int8" { format!("(get0 {body})") } else { body };
        let quantizers = [
            (format!("(quantize-tokens {x} ?first)"), Some(Ending::PerToken)),
            (format!("(dynamic-quantize {x})"), Some(Ending::Dynamic)),
            (format!("(quantize ?to {x} ?first ?second)"), None),
        ];
        for (spelling, ending) in quantizers {
            let operands = operands.clone();
            rules.push(rule(name, [spelling], move |m| {
                end(m, &borrowed(&operands), ending.or_else(|| static_ending(m))?)
            }));
        }
    }
    rules
}

fn static_ending(m: &Match) -> Option<Ending> {
    let Op::Quantize(dtype) = m.op("?to")? else { return None };
    require(m.is_single("?first") && m.is_single("?second"))?;
    Some(Ending::Static(dtype))
}

/// One kernel gives the results of both, so that other readers of the floats need no second copy of the producer.
fn end(m: &mut Match, operands: &[&str], ending: Ending) -> Option<Id> {
    let (op, extra) = (m.op("?how")?, &["?first", "?second"][..ending.op().arity()? - 1]);
    let (producer, fused) =
        (m.add(op.clone(), operands)?, m.add(op.with_ending(Some(ending))?, &[operands, extra].concat())?);
    let before = [m.results(producer), m.results(m.root)].concat();
    before.into_iter().zip(m.results(fused)).try_for_each(|(before, after)| m.equate(before, after))?;
    Some(m.root)
}
