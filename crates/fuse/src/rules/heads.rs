//! Folds the scaling, cutting, transposing and rotating around an attention into the way it reads and writes.

use super::attention::OPERANDS;
use crate::rule::{Match, Rule, require, rule};
use itertools::Itertools;
use qfuse_ir::fused::{Attention, Heads, View};
use qfuse_ir::{DType, Dim, Op, Type};

const HEADS: [&str; 4] = ["?source", "?cos", "?sin", "?past"];

/// A rule for each viewed operand being `spelling`. `absorb` changes the view so that it can read `?x` instead.
fn for_each_view(name: &'static str, spelling: &str, absorb: fn(&mut Match, &mut View) -> Option<()>) -> Vec<Rule> {
    let readers =
        [0, 1, 2].map(|index| ("attention", &OPERANDS[..], index)).into_iter().chain([("heads", &HEADS[..], 0)]);
    let for_one = |(reader, operands, index): (&str, &[&'static str], usize)| {
        let (mut before, mut after) = (operands.to_vec(), operands.to_vec());
        (before[index], after[index]) = (spelling, "?x");
        rule(name, [format!("({reader} ?how {})", before.join(" "))], move |m| {
            let mut op = m.op("?how")?;
            match &mut op {
                Op::Attention(how) => absorb(m, &mut how.views[index]),
                Op::Heads(view) => absorb(m, view),
                _ => None,
            }?;
            m.add(op, &after)
        })
    };
    readers.map(for_one).collect()
}

/// Rotary embedding and a KV cache.
fn decoder_rules() -> Vec<Rule> {
    let either = |op: &str, a: &str, b: &str| [format!("({op} {a} {b})"), format!("({op} {b} {a})")];
    let turned = "(concat ?along (neg (slice ?cut ?source ?middle ?end)) (slice ?cut ?source ?start ?middle))";
    let terms = either("mul", "?source", "?cos").into_iter().cartesian_product(either("mul", turned, "?sin"));
    vec![
        rule("rotary", terms.flat_map(|(straight, turned)| either("add", &straight, &turned)), |m| {
            let (rank, width) = (m.rank("?source")?, m.width("?source")?);
            require(m.op("?along")? == Op::Concat(rank - 1) && m.op("?cut")? == Op::Slice { axis: rank - 1, step: 1 })?;
            require(m.index("?start")? == 0 && 2 * m.index("?middle")? == width && m.index("?end")? >= width)?;
            require(m.width("?cos")? == width && m.width("?sin")? == width)?;
            m.add(Op::Heads(View::whole(rank)), &HEADS)
        }),
        rule(
            "append-cache",
            ["(concat ?along ?past ?source)", "(concat ?along ?past (heads ?how ?source ?cos ?sin _))"],
            |m| {
                require(m.rank(m.root)? == 4 && m.op("?along")? == Op::Concat(2))?;
                m.add(m.op("?how").unwrap_or(Op::Heads(View::whole(4))), &HEADS)
            },
        ),
    ]
}

pub(super) fn rules() -> Vec<Rule> {
    let scaled = ["(mul ?q ?factor) ?k", "(mul ?factor ?q) ?k", "?q (mul ?k ?factor)", "?q (mul ?factor ?k)"];
    let scale =
        rule("attention-scale", scaled.map(|operands| format!("(attention ?how {operands} ?v ?mask _ _ _ _)")), |m| {
            let Op::Attention(mut how) = m.op("?how")? else { return None };
            how.scale *= m.number("?factor")?;
            require(how.scale.is_normal())?;
            m.add(Op::Attention(how), &OPERANDS)
        });
    let transposes = for_each_view("attention-transpose", "(transpose ?order ?x)", |m, view| {
        let Op::Transpose(order) = m.op("?order")? else { return None };
        require(view.heads.is_none())?;
        view.order.iter_mut().for_each(|axis| *axis = order[*axis]);
        Some(())
    });
    let splits = for_each_view("split-heads", "(reshape ?x ?shape)", |m, view| {
        let split = m.build("(reshape ?x ?shape)")?;
        let [tokens @ .., count, width] = m.shape(split)? else { return None };
        require(view.heads.is_none())?;
        view.heads = Some(Heads { first_column: 0, count: count.size()?, width: width.size()? });
        let whole = m.shaped(Op::Reshape, "?x", &[tokens, &[count * width]].concat())?;
        m.bind("?x", whole);
        Some(())
    });
    let slices = for_each_view("split-heads", "(slice ?along ?x ?start ?end)", |m, view| {
        require(m.op("?along")? == Op::Slice { axis: m.rank("?x")? - 1, step: 1 })?;
        view.heads.as_mut()?.first_column += m.index("?start")?;
        Some(())
    });
    let groups = for_each_view("grouped-heads", "(reshape (expand ?x ?wide) ?shape)", |m, view| {
        let (wide, whole) = (m.build("(expand ?x ?wide)")?, m.build("(reshape (expand ?x ?wide) ?shape)")?);
        let [batch @ .., heads, one, tokens, width] = m.shape("?x")? else {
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
    [transposes, splits, slices, groups, decoder_rules(), vec![scale, boolean, merge]].into_iter().flatten().collect()
}
