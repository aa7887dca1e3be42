//! Small steps towards one spelling, so that the rules that recognise something need not know every exporter's.

use crate::rule::{Match, Mention, Rule, require, rule};
use egg::Id;
use qfuse_ir::{Binary, DType, Op, Unary};

/// Exact, and only doubles the terms. Associativity, which would do neither, is left out.
pub(super) fn commuting() -> Vec<Rule> {
    vec![
        rule("commute", ["(add ?a ?b)"], |m| m.build("(add ?b ?a)")).mentioned(Mention::Never),
        rule("commute", ["(mul ?a ?b)"], |m| m.build("(mul ?b ?a)")).mentioned(Mention::Never),
    ]
}

fn in_f32(m: &mut Match, result: &str) -> Option<Id> {
    require(m.dtype(m.root)? == DType::F32)?;
    m.build(result)
}

pub(super) fn rules() -> Vec<Rule> {
    let mut rules = vec![
        rule("divide-to-multiply", ["(div ?x ?divisor)"], |m| {
            m.bind_number("?factor", Some(m.number("?divisor")?.recip()).filter(|factor| factor.is_normal())?)?;
            in_f32(m, "(mul ?x ?factor)")
        }),
        rule("reciprocal", ["(div ?one ?x)"], |m| {
            require(m.number("?one")? == 1.0).and_then(|()| in_f32(m, "(reciprocal ?x)"))
        }),
        rule("reciprocal", ["(mul ?a (reciprocal (sqrt ?x)))"], |m| in_f32(m, "(div ?a (sqrt ?x))")),
        rule("small-power", ["(pow ?x ?power)"], |m| match m.number("?power")? {
            2.0 => in_f32(m, "(mul ?x ?x)"),
            3.0 => in_f32(m, "(mul ?x (mul ?x ?x))"),
            -0.5 => in_f32(m, "(reciprocal (sqrt ?x))"),
            _ => None,
        }),
        // A reduction that drops its axis is a reshape, which the next step often undoes.
        rule("undo-reshape", ["(reshape (mul (reshape ?x ?flat) ?factor) ?shape)"], |m| {
            require(m.same_shape("?x", m.root) && m.is_single("?factor"))?;
            let (scaled, flat) = (m.build("(mul ?x ?factor)")?, m.build("(mul (reshape ?x ?flat) ?factor)")?);
            let view = m.add(Op::Reshape, &[scaled, m.id("?flat")])?;
            m.equate(flat, view).and(Some(scaled))
        }),
        // As the conversion of an old Softmax to a newer opset leaves it.
        rule("undo-reshape", ["(reshape (softmax (reshape ?x ?flat)) ?shape)"], |m| {
            let flat = m.build("(reshape ?x ?flat)")?;
            require(m.same_shape("?x", m.root) && m.shape(flat)?.last()?.same(m.shape("?x")?.last()?))?;
            m.build("(softmax ?x)")
        }),
        rule("compose-transposes", ["(transpose ?outer (transpose ?inner ?x))"], |m| {
            let (Op::Transpose(outer), Op::Transpose(inner)) = (m.op("?outer")?, m.op("?inner")?) else { return None };
            let order: Vec<usize> = outer.iter().map(|&axis| inner[axis]).collect();
            if order.is_sorted() { Some(m.id("?x")) } else { m.add(Op::Transpose(order), &["?x"]) }
        }),
        // PyTorch's dynamo exporter flattens the batch to transpose the keys.
        rule("batched-transpose", ["(reshape (transpose ?order (reshape ?x ?flat)) ?shape)"], |m| {
            let (flat, rank) = (m.build("(reshape ?x ?flat)")?, m.rank("?x")?);
            require(m.op("?order")? == Op::Transpose(vec![0, 2, 1]) && rank >= 2)?;
            require(m.shape(flat)?[1..].iter().zip(&m.shape("?x")?[rank - 2..]).all(|(a, b)| a.same(b)))?;
            let swapped = m.add(Op::Transpose((0..rank - 2).chain([rank - 1, rank - 2]).collect()), &["?x"])?;
            m.same_shape(swapped, m.root).then_some(swapped)
        }),
        rule("sink-expand", ["(cast ?to (expand ?x ?shape))"], |m| expanded(m, "(cast ?to ?x)")),
        rule(
            "sink-expand",
            [
                "(where (expand ?c ?shape) ?a ?b)",
                "(where ?c (expand ?a ?shape) ?b)",
                "(where ?c ?a (expand ?b ?shape))",
            ],
            |m| expanded(m, "(where ?c ?a ?b)"),
        ),
        // Mean pooling counts its tokens on a mask that is as wide as they are.
        rule("sink-expand", ["(reduce ?how (expand ?x ?shape))"], |m| {
            let Op::Reduce { axes, .. } = m.op("?how")? else { return None };
            let wide = m.build("(expand ?x ?shape)")?;
            let (before, after) = (m.shape("?x")?, m.shape(wide)?);
            require(before.len() == after.len() && axes.into_iter().all(|axis| before[axis].same(&after[axis])))?;
            let (small, shape) = (m.build("(reduce ?how ?x)")?, m.shape(m.root)?.to_vec());
            m.shaped(Op::Expand, small, &shape)
        }),
    ];
    for name in Unary::ALL.iter().map(|&op| Op::Unary(op).name()) {
        rules.push(rule("sink-expand", [format!("({name} (expand ?x ?shape))")], move |m| {
            expanded(m, &format!("({name} ?x)"))
        }));
    }
    for name in Binary::ALL.iter().map(|&op| Op::Binary(op).name()) {
        let spellings = [format!("({name} (expand ?a ?shape) ?b)"), format!("({name} ?a (expand ?b ?shape))")];
        rules.push(rule("sink-expand", spellings, move |m| expanded(m, &format!("({name} ?a ?b)"))));
    }
    rules
}

/// Does element-wise work before a broadcast, not after. Masks then reach an attention as one row for all queries.
fn expanded(m: &mut Match, work: &str) -> Option<Id> {
    let small = m.build(work)?;
    if m.same_shape(small, m.root) { Some(small) } else { m.add(Op::Expand, &[small, m.id("?shape")]) }
}
