//! Runs of element-wise work in f32, done a block at a time with nothing stored in between.

use super::{borrowed, variables};
use crate::rule::{Match, Rule, require, rule};
use egg::Id;
use qfuse_ir::{Binary, DType, Op, Step, Unary};

const MOST_STEPS: usize = 12;

/// Adds a step to the chain `?chain`, or starts one. `?other` is the step's operand, if it has one.
fn extend(m: &mut Match, step: Option<Step>) -> Option<Id> {
    let mut steps = if let Some(Op::Chain(steps)) = m.op("?chain") { steps } else { vec![] };
    let operands = variables("x", 1 + steps.iter().map(|step| step.operands()).sum::<usize>());
    let mut operands = borrowed(&operands);
    operands.extend(m.has("?other").then_some("?other"));
    steps.extend(step);
    require(m.dtype(m.root)? == DType::F32 && steps.len() <= MOST_STEPS)?;
    // A small result that is broadcast afterwards would be computed again for every copy.
    let before = m.has("?chain").then(|| m.build(&link()));
    require(before.is_none_or(|before| before.is_some_and(|before| m.same_shape(before, m.root))))?;
    m.add(Op::Chain(steps), &operands)
}

fn link() -> String {
    format!("(chain ?chain {})", variables("x", Op::CHAIN_OPERANDS).join(" "))
}

pub(super) fn rules() -> Vec<Rule> {
    let (mut rules, link) = (vec![rule("chain", ["(cast ?to ?x0)"], |m| extend(m, None))], link());
    let mut add =
        |spellings: Vec<String>, step: Step| rules.push(rule("chain", spellings, move |m| extend(m, Some(step))));
    for &op in Unary::ALL {
        let name = Op::Unary(op).name();
        add(vec![format!("({name} ?x0)"), format!("({name} {link})")], Step::Unary(op));
    }
    for &op in Binary::ALL {
        let name = Op::Binary(op).name();
        add(vec![format!("({name} ?x0 ?other)"), format!("({name} {link} ?other)")], Step::Binary(op));
        add(vec![format!("({name} ?other {link})")], Step::Reversed(op));
    }
    rules
}
