//! Folds the scaling, cutting and transposing around an attention into the way it reads and writes.

use super::attention::OPERANDS;
use crate::rule::{Match, Rule, require, rule};
use qfuse_ir::fused::{Attention, Heads};
use qfuse_ir::{DType, Dim, Op, Products, Type};

/// A rule for each of q, k and v being `spelling`. `absorb` changes the attention so that it can read `?x` instead.
fn for_each_operand(
    name: &'static str,
    spelling: &str,
    absorb: fn(&mut Match, &mut Attention, usize) -> Option<()>,
) -> [Rule; 3] {
    [0, 1, 2].map(|index| {
        let (mut before, mut after) = (OPERANDS, OPERANDS);
        (before[index], after[index]) = (spelling, "?x");
        rule(name, [format!("(attention ?how {})", before.join(" "))], move |m| {
            let Op::Attention(mut how) = m.op("?how")? else { return None };
            absorb(m, &mut how, index)?;
            m.add(Op::Attention(how), &after)
        })
    })
}

pub(super) fn rules() -> Vec<Rule> {
    let scale = |m: &mut Match, how: &mut Attention, index| {
        // Under given scales the factor decides the codes, so it must stay in front.
        require(index < 2 && how.products == Products::Float)?;
        how.scale *= m.number("?factor")?;
        require(how.scale.is_normal())
    };
    let transposes = for_each_operand("attention-transpose", "(transpose ?order ?x)", |m, how, index| {
        let (Op::Transpose(order), view) = (m.op("?order")?, &mut how.views[index]) else { return None };
        require(view.heads.is_none())?;
        view.order.iter_mut().for_each(|axis| *axis = order[*axis]);
        Some(())
    });
    let splits = for_each_operand("split-heads", "(reshape ?x ?shape)", |m, how, index| {
        let split = m.build("(reshape ?x ?shape)")?;
        let [tokens @ .., count, width] = m.shape(split)? else { return None };
        require(how.views[index].heads.is_none())?;
        how.views[index].heads = Some(Heads { first_column: 0, count: count.size()?, width: width.size()? });
        let whole = m.shaped(Op::Reshape, "?x", &[tokens, &[count * width]].concat())?;
        m.bind("?x", whole);
        Some(())
    });
    let slices = for_each_operand("split-heads", "(slice ?along ?x ?start ?end)", |m, how, index| {
        require(m.op("?along")? == Op::Slice { axis: m.rank("?x")? - 1, step: 1 })?;
        how.views[index].heads.as_mut()?.first_column += m.index("?start")?;
        Some(())
    });
    let groups = for_each_operand("grouped-heads", "(reshape (expand ?x ?wide) ?shape)", |m, how, index| {
        let (wide, whole) = (m.build("(expand ?x ?wide)")?, m.build("(reshape (expand ?x ?wide) ?shape)")?);
        let ([batch @ .., heads, one, tokens, width], view) = (m.shape("?x")?, &mut how.views[index]) else {
            return None;
        };
        let group = m.shape(wide)?.iter().nth_back(2)?.clone();
        let with = |middle: &[Dim]| Type::new(DType::F32, batch.iter().chain(middle).chain([tokens, width]).cloned());
        require(one.is(1) && with(&[heads.clone(), group.clone()]).same_shape(m.ty(wide)?))?;
        require(with(&[heads * &group]).same_shape(m.ty(whole)?))?;
        require(view.heads.is_none() && view.group == 1 && view.order[batch.len()] == batch.len())?;
        view.group = group.size()?;
        let shared = m.shaped(Op::Reshape, "?x", &with(std::slice::from_ref(heads)).shape?)?;
        m.bind("?x", shared);
        Some(())
    });
    let boolean = rule("boolean-mask", ["(attention ?how ?q ?k ?v (where ?mask ?zero ?fill) ?sq ?sk ?sv ?sp)"], |m| {
        require(m.number("?zero")? == 0.0 && m.number("?fill")? == f32::NEG_INFINITY)?;
        m.add(m.op("?how")?, &OPERANDS)
    });
    let merge = rule(
        "merge-heads",
        ["(reshape (transpose ?order (attention ?how ?q ?k ?v ?mask ?sq ?sk ?sv ?sp)) ?shape)"],
        |m| {
            let (Op::Attention(how), Op::Transpose(mut order)) = (m.op("?how")?, m.op("?order")?) else { return None };
            let heads = order.len().checked_sub(3)?;
            order.swap(heads, heads + 1);
            require(order.is_sorted() && !how.merge_heads)?;
            let merged = m.add(Op::Attention(Attention { merge_heads: true, ..how }), &OPERANDS)?;
            if m.same_shape(merged, m.root) { Some(merged) } else { m.add(Op::Reshape, &[merged, m.id("?shape")]) }
        },
    );
    let scales =
        ["(mul ?x ?factor)", "(mul ?factor ?x)"].map(|spelling| for_each_operand("attention-scale", spelling, scale));
    scales.into_iter().chain([transposes, splits, slices, groups]).flatten().chain([boolean, merge]).collect()
}
