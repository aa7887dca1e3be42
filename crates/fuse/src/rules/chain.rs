//! Runs of element-wise work in f32, done a block at a time with nothing stored in between.

use super::variables;
use crate::rule::{Match, Rule, require, rule};
use egg::Id;
use qfuse_ir::{Binary, DType, Op, Step, Unary};

const MOST_STEPS: usize = 12;

/// The steps and operands of the chain whose variables are named after `name`. Without a chain there is one operand.
fn parts(m: &mut Match, name: &str) -> Option<(Vec<Step>, Vec<Id>)> {
    let chain = m.op(&*format!("?{name}"));
    let steps = if let Some(Op::Chain(steps)) = &chain { steps.clone() } else { vec![] };
    let operands = variables(name, 1 + steps.iter().map(|step| step.operands()).sum::<usize>());
    // A small result that is broadcast afterwards would be computed again for every copy.
    require(chain.is_none() || m.build(&link(name)).is_some_and(|before| m.same_shape(before, m.root)))?;
    Some((steps, operands.iter().map(|operand| m.id(&**operand)).collect()))
}

/// Adds a step to the chain `?x`, or starts one. The step's operand, if it has one, is `?other` or the chain `?y`.
fn extend(m: &mut Match, step: Option<Step>) -> Option<Id> {
    let (mut steps, mut operands) = parts(m, "x")?;
    if let (Some(Step::Binary(op)), true) = (step, m.has("?y")) {
        let (more, others) = parts(m, "y")?;
        steps.extend([Step::Save].into_iter().chain(more).chain([Step::Combine(op)]));
        operands.extend(others);
    } else {
        steps.extend(step);
        operands.extend(m.has("?other").then(|| m.id("?other")));
    }
    require(m.dtype(m.root)? == DType::F32 && steps.len() <= MOST_STEPS)?;
    m.add(Op::Chain(steps), &operands)
}

fn link(name: &str) -> String {
    format!("(chain ?{name} {})", variables(name, Op::CHAIN_OPERANDS).join(" "))
}

pub(super) fn rules() -> Vec<Rule> {
    let (mut rules, x, y) = (vec![rule("chain", ["(cast ?to ?x0)"], |m| extend(m, None))], link("x"), link("y"));
    let mut add =
        |spellings: Vec<String>, step: Step| rules.push(rule("chain", spellings, move |m| extend(m, Some(step))));
    for &op in Unary::ALL {
        let name = Op::Unary(op).name();
        add(vec![format!("({name} ?x0)"), format!("({name} {x})")], Step::Unary(op));
    }
    for &op in Binary::ALL {
        let name = Op::Binary(op).name();
        add(
            vec![format!("({name} ?x0 ?other)"), format!("({name} {x} ?other)"), format!("({name} {x} {y})")],
            Step::Binary(op),
        );
        add(vec![format!("({name} ?other {x})")], Step::Reversed(op));
    }
    rules
}
