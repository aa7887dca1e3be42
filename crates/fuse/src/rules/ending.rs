//! Fuses a quantizer into the kernel that makes its input.

use super::{borrowed, norm, variables};
use crate::rule::{Match, Rule, require, rule};
use egg::Id;
use qfuse_ir::fused::Ending;
use qfuse_ir::{DType, Op};

pub(super) fn norm_rules() -> Vec<Rule> {
    let lift =
        rule("residual-norm-int8", ["(normalize ?how ?a ?weight ?shift)"], |m| Some(norm::of_terms(m, DType::F32)?[0]));
    [lift].into_iter().chain(endings("residual-norm-int8", &[("norm", 5), ("embed", 14)], "(get0 {})")).collect()
}

pub(super) fn product_rules() -> Vec<Rule> {
    let attention = endings("attention-requantize", &[("attention", 8)], "{}");
    endings("linear-requantize", &[("linear", 8)], "{}").into_iter().chain(attention).collect()
}

/// For operators with their numbers of operands. `floats` spells the result that is quantized.
fn endings(name: &'static str, producers: &[(&str, usize)], floats: &str) -> Vec<Rule> {
    let mut rules = vec![];
    for &(producer, arity) in producers {
        let operands = variables("x", arity);
        let x = floats.replace("{}", &format!("({producer} ?how {})", operands.join(" ")));
        let quantizers = [
            (format!("(quantize-tokens {x} ?first)"), Some(Ending::PerToken)),
            (format!("(quantize-rotated {x} ?first)"), Some(Ending::Rotated)),
            (format!("(quantize-symmetric {x} ?first)"), Some(Ending::Symmetric)),
            (format!("(quantize-fp8 {x})"), Some(Ending::Fp8)),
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
    require(m.is_single("?first") && m.is_single("?second") && (dtype.is_integer() || !m.has("?second")))?;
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
