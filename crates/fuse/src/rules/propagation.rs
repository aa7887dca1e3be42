//! Operators on quantized tensors, done on their codes. None of these adds a quantizer, and none changes a value by
//! more than float rounding. Transposes and reshapes are in `quantized`, because products need them too.

use crate::rule::{Match, Rule, require, rule};
use egg::Id;
use qfuse_ir::window::Pooling;
use qfuse_ir::{DType, Element, Op, Tensor, with_element};

const X: &str = "(dequantize ?x ?scale ?zero)";
const Y: &str = "(dequantize ?y ?scale ?zero)";
/// Joins of more tensors than this go through floats.
const MOST_JOINED: usize = 8;

fn per_tensor(m: &mut Match, result: &str) -> Option<Id> {
    require(m.is_single("?scale") && m.is_single("?zero"))?;
    m.build(result)
}

/// One scale under which different codes stay different, finite values.
fn ordinary_scale(m: &Match) -> Option<f32> {
    require(m.is_single("?zero") && m.dtype("?x")?.code_range().is_some())?;
    m.number("?scale").filter(|scale| (1e-30..1e30).contains(&scale.abs()))
}

pub(super) fn rules() -> Vec<Rule> {
    let mut rules = vec![
        rule("select-codes", [format!("(slice ?along {X} ?start ?end)")], slice),
        rule("select-codes", [format!("(gather ?axis {X} ?ids)")], |m| {
            per_tensor(m, "(dequantize (gather ?axis ?x ?ids) ?scale ?zero)")
        }),
        rule("select-codes", [format!("(expand {X} ?shape)")], |m| {
            per_tensor(m, "(dequantize (expand ?x ?shape) ?scale ?zero)")
        }),
        rule("select-codes", [format!("(pool ?how {X})")], |m| {
            require(matches!(m.op("?how")?, Op::Pool { pooling: Pooling::Max, .. }) && ordinary_scale(m)? > 0.0)?;
            m.build("(dequantize (pool ?how ?x) ?scale ?zero)")
        }),
        rule("keep-codes", [format!("(quantize ?to {X} ?scale ?zero)")], |m| {
            // The only codes that do not come back are e5m2's infinities, which saturate.
            require(ordinary_scale(m).is_some() && m.dtype("?x")? != DType::E5M2)?;
            Some(m.id("?x"))
        }),
        rule("scale-codes", [format!("(mul {X} ?factor)")], |m| rescaled(m, m.number("?factor")?)),
        // Negating the codes would wrap at -128.
        rule("scale-codes", [format!("(neg {X})")], |m| rescaled(m, -1.0)),
        rule("relu-codes", [format!("(relu {X})")], |m| {
            let dtype = m.dtype("?x").filter(|dtype| dtype.is_integer())?;
            let limit = if ordinary_scale(m)? > 0.0 { "max" } else { "min" };
            let zero = m.number_or("?zero", 0.0)?;
            let level = m.constant(with_element!(dtype, |T| Tensor::scalar(T::from_f32(zero))))?;
            m.bind("?level", level);
            m.build(&format!("(dequantize ({limit} ?x ?level) ?scale ?zero)"))
        }),
        rule("compare-codes", [format!("(less {X} {Y})")], |m| {
            require(m.dtype("?x")?.is_integer())?;
            m.build(if ordinary_scale(m)? > 0.0 { "(less ?x ?y)" } else { "(less ?y ?x)" })
        }),
        // The other operand is rounded and clipped, so this holds only under the graph's own quantizer.
        rule("where-codes", [format!("(quantize ?to (where ?keep {X} ?other) ?scale ?zero)")], |m| {
            require(ordinary_scale(m).is_some() && m.dtype("?x")? != DType::E5M2)?;
            m.build("(where ?keep ?x (quantize ?to ?other ?scale ?zero))")
        }),
    ];
    rules.extend((2..=MOST_JOINED).map(|count| {
        let parts = |spell: fn(String) -> String| {
            super::variables("x", count).into_iter().map(spell).collect::<Vec<_>>().join(" ")
        };
        let result = format!("(dequantize (concat ?axis {}) ?scale ?zero)", parts(|x| x));
        rule("join-codes", [format!("(concat ?axis {})", parts(|x| X.replace("?x", &x)))], move |m| {
            per_tensor(m, &result)
        })
    }));
    rules
}

fn rescaled(m: &mut Match, factor: f32) -> Option<Id> {
    m.bind_number("?new", Some(m.number("?scale")? * factor).filter(|scale| scale.is_normal())?)?;
    m.build("(dequantize ?x ?new ?zero)")
}

/// A scale along the sliced axis is cut with it.
fn slice(m: &mut Match) -> Option<Id> {
    let Op::Slice { axis, step } = m.op("?along")? else { return None };
    let from_last = m.rank("?x")? - axis;
    for operand in ["?scale", "?zero"] {
        let own = m.rank(operand).and_then(|rank| rank.checked_sub(from_last));
        if let Some(axis) = own.filter(|&axis| m.shape(operand).is_some_and(|shape| !shape[axis].is(1))) {
            let cut = m.add(Op::Slice { axis, step }, &[operand, "?start", "?end"])?;
            m.bind(operand, cut);
        }
    }
    m.build("(dequantize (slice ?along ?x ?start ?end) ?scale ?zero)")
}
