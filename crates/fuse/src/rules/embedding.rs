//! Table lookups, and the norm of their sum.

use crate::rule::{Match, Rule, require, rule};
use egg::Id;
use itertools::Itertools;
use qfuse_ir::Op;

pub(super) fn rules() -> Vec<Rule> {
    // Each term of the sum is a lookup, codes, or anything else.
    let term = |at| {
        [
            format!("(lookup ?t{at} ?i{at} ?s{at} ?z{at})"),
            format!("(dequantize ?t{at} ?s{at} ?z{at})"),
            format!("?t{at}"),
        ]
    };
    let sums = (0..3).map(term).multi_cartesian_product().filter(|terms| terms.concat().contains('('));
    vec![
        rule("lookup", ["(gather ?axis ?table ?ids)", "(gather ?axis (dequantize ?table ?scale ?zero) ?ids)"], lookup),
        rule("lookup", ["(dequantize (gather ?axis ?table ?ids) ?scale ?zero)"], |m| {
            require(m.is_single("?scale") && m.is_single("?zero"))?;
            lookup(m)
        }),
        rule("embedding-norm", sums.map(|terms| format!("(norm ?how {} ?weight ?shift)", terms.join(" "))), |m| {
            let Op::Norm(how) = m.op("?how")? else { return None };
            let is_decodable =
                |at| m.has(&*format!("?i{at}")) || m.is_single(&*format!("?s{at}")) && m.is_single(&*format!("?z{at}"));
            require((0..3).all(is_decodable))?;
            let terms = (0..3).cartesian_product(["t", "i", "s", "z"]).map(|(at, part)| m.id(&*format!("?{part}{at}")));
            let operands = terms.chain([m.id("?weight"), m.id("?shift")]).collect_vec();
            m.add(Op::Embed(how), &operands)
        }),
    ]
}

fn lookup(m: &mut Match) -> Option<Id> {
    require(m.op("?axis")? == Op::Gather(0) && m.is_constant("?table") && m.rank("?table")? == 2)?;
    m.build("(lookup ?table ?ids ?scale ?zero)")
}
