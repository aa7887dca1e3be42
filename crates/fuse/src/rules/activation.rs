//! GELU and SiLU, spelled out.

use crate::rule::{Mention, Rule, require, rule};
use qfuse_ir::DType;
use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

/// `x · ½ · (1 + curve)`, in each order of multiplication.
fn gated(curve: &str) -> [String; 3] {
    let gate = format!("(add {curve} ?one)");
    [
        format!("(mul (mul ?x {gate}) ?half)"),
        format!("(mul (mul ?x ?half) {gate})"),
        format!("(mul ?x (mul {gate} ?half))"),
    ]
}

pub(super) fn rules() -> Vec<Rule> {
    let cubics = [
        "(tanh (mul (add ?x (mul (mul ?x (mul ?x ?x)) ?cubic)) ?slope))",
        "(tanh (mul (add ?x (mul (mul (mul ?x ?cubic) ?x) ?x)) ?slope))",
        "(tanh (mul (mul ?x ?slope) (add (mul (mul ?x ?cubic) ?x) ?one)))",
    ];
    vec![
        rule("gelu", gated("(erf (mul ?x ?slope))"), |m| {
            require(m.dtype("?x")? == DType::F32)?;
            let exact = m.is_near("?slope", FRAC_1_SQRT_2) && m.is_near("?one", 1.0) && m.is_near("?half", 0.5);
            m.demand(exact, "its constants are not those of GELU")?;
            m.build("(gelu ?x)")
        })
        .mentioned(Mention::Always),
        rule("gelu-tanh", cubics.into_iter().flat_map(gated), |m| {
            require(m.dtype("?x")? == DType::F32)?;
            let curve = m.is_near("?slope", FRAC_2_PI.sqrt()) && m.is_near("?cubic", 0.044715);
            m.demand(
                curve && m.is_near("?one", 1.0) && m.is_near("?half", 0.5),
                "its constants are not those of GELU",
            )?;
            m.build("(gelu-tanh ?x)")
        })
        .mentioned(Mention::Always),
        rule("silu", ["(mul ?x (sigmoid ?x))"], |m| {
            require(m.dtype("?x")? == DType::F32).and_then(|()| m.build("(silu ?x)"))
        }),
    ]
}
