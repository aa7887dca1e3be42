//! The one expansion of attention, and the cutting into heads that comes before it.

use crate::node::Node;
use crate::ops::shape::repeat;
use anyhow::{Context, Result, bail, ensure};
use qfuse_ir::{Binary, DType, Op, Reduction, Unary, Value};
use std::ops::Range;

/// An attribute that counts something. 0 stands for none.
pub(super) fn count(n: &mut Node, name: &str) -> Result<Option<usize>> {
    let given = n.int(name)?.filter(|&count| count != 0);
    given.map(|count| usize::try_from(count).ok().with_context(|| format!("its {name} is negative"))).transpose()
}

pub(super) fn required_count(n: &mut Node, name: &str) -> Result<usize> {
    count(n, name)?.with_context(|| format!("it does not give its {name}"))
}

/// The size of the last axis.
pub(super) fn width(n: &Node, x: Value) -> Result<usize> {
    n.shape(x)?.last().and_then(|size| size.size()).context("the last axis of an input must have a fixed size")
}

pub(super) fn slice(n: &mut Node, x: Value, axis: usize, range: Range<usize>) -> Result<Value> {
    let operands = [x, n.sizes([range.start])?, n.sizes([range.end])?];
    n.apply(Op::Slice { axis, step: 1 }, &operands)
}

/// Cuts the last axis into the parts for queries, keys and values.
pub(super) fn unpack(n: &mut Node, packed: Value, [q, k, v]: [usize; 3]) -> Result<[Value; 3]> {
    let (whole, axis) = (width(n, packed)?, n.rank(packed)? - 1);
    let fits = q.saturating_add(k).saturating_add(v) == whole;
    ensure!(fits, "{whole} columns do not hold queries, keys and values of {q}, {k} and {v}");
    Ok([slice(n, packed, axis, 0..q)?, slice(n, packed, axis, q..q + k)?, slice(n, packed, axis, q + k..whole)?])
}

/// `[B, L, H·D]` to `[B, H, L, D]`. An input of rank 4 is that already.
pub(super) fn by_head(n: &mut Node, x: Value, heads: Option<usize>) -> Result<Value> {
    match n.rank(x)? {
        4 => Ok(x),
        3 => {
            let (heads, width) = (heads.context("it does not give its number of heads")?, width(n, x)?);
            ensure!(heads > 0 && width % heads == 0, "a width of {width} does not divide into {heads} heads");
            let split = n.split_last_axis(x, heads, width / heads)?;
            n.swap_axes(split, 3, 2)
        }
        rank => bail!("an input of rank {rank} cannot be cut into heads"),
    }
}

pub(super) fn after_past(n: &mut Node, past: Option<Value>, new: Value) -> Result<Value> {
    past.map_or(Ok(new), |past| n.apply(Op::Concat(2), &[past, new]))
}

/// The past keys and values, which are the input `first` and the next.
pub(super) fn past(n: &Node, first: usize) -> Result<[Option<Value>; 2]> {
    let past = [n.optional(first), n.optional(first + 1)];
    ensure!(past[0].is_some() == past[1].is_some(), "it needs both past keys and past values, or neither");
    Ok(past)
}

#[derive(Default)]
pub(super) struct Scoring {
    /// One over the root of a head's size, if absent.
    pub scale: Option<f32>,
    pub softcap: Option<f32>,
    /// Added to the scores, after the cap.
    pub bias: Option<Value>,
    /// Whether the bias may be -∞ for all of a query's keys, which then gives zeros.
    pub may_hide_rows: bool,
    /// Whether the result is `[B, L, H·D]`.
    pub merges_heads: bool,
}

pub(super) struct Attended {
    pub output: Value,
    /// The scores scaled, capped and biased, and then the probabilities.
    pub stages: [Value; 4],
}

fn zero_where(n: &mut Node, hidden: Option<Value>, x: Value) -> Result<Value> {
    let Some(hidden) = hidden else { return Ok(x) };
    let zero = n.scalar(DType::F32, 0.0)?;
    n.apply(Op::Where, &[hidden, zero, x])
}

/// Which queries see no key, as `[B, H, L, 1]` or something that broadcasts to it, unless it is certain that none does.
fn hidden_rows(n: &mut Node, bias: Value) -> Result<Option<Value>> {
    let rank = n.rank(bias)?;
    ensure!(rank <= 4, "its mask has rank {rank}");
    let bias = n.regroup(bias, std::iter::repeat_n(0..0, 4 - rank).chain((0..rank).map(|axis| axis..axis + 1)))?;
    let highest = n.reduce(Reduction::Max, bias, 1)?;
    let hidden = n.with_number(Binary::Equal, highest, f32::NEG_INFINITY)?;
    Ok(n.constant(hidden).is_none_or(|rows| rows.to_f64().contains(&1.0)).then_some(hidden))
}

impl Scoring {
    fn scaled(&self, n: &mut Node, q: Value, products: Value) -> Result<Value> {
        if let Some(scale) = self.scale {
            return n.with_number(Binary::Mul, products, scale);
        }
        let depth = n.size_of(q, 3..4)?;
        let depth = n.cast(depth, DType::F32)?;
        let root = n.unary(Unary::Sqrt, depth)?;
        n.binary(Binary::Div, products, root)
    }

    /// Attends with operands of shape `[B, H, L, D]`. Neighbouring query heads may share a head of keys and values.
    pub fn attend(self, n: &mut Node, [q, k, v]: [Value; 3]) -> Result<Attended> {
        let (heads, shared) = (n.size_of(q, 1..2)?, n.size_of(k, 1..2)?);
        if let (Some(heads), Some(shared)) = (n.shape(q)?[1].size(), n.shape(k)?[1].size()) {
            ensure!(shared > 0 && heads % shared == 0, "{heads} query heads cannot share {shared} key heads");
        }
        let group = n.binary(Binary::Div, heads, shared)?;
        let (keys, values) = (repeat(n, k, 1, group, false)?, repeat(n, v, 1, group, false)?);
        let keys = n.swap_axes(keys, 2, 1)?;
        let products = n.apply(Op::Matmul, &[q, keys])?;
        let scaled = self.scaled(n, q, products)?;
        let mut capped = scaled;
        if let Some(cap) = self.softcap.filter(|&cap| cap > 0.0) {
            capped = n.with_number(Binary::Div, capped, cap)?;
            capped = n.unary(Unary::Tanh, capped)?;
            capped = n.with_number(Binary::Mul, capped, cap)?;
        }
        let biased = n.maybe(Binary::Add, capped, self.bias)?;
        let weights = n.apply(Op::Softmax, &[biased])?;
        let mut output = n.apply(Op::Matmul, &[weights, values])?;

        // The bias decides which rows are zero, so a NaN that the operands cause stays one.
        let hidden = self.bias.filter(|_| self.may_hide_rows).map(|bias| hidden_rows(n, bias)).transpose()?.flatten();
        let stages = [scaled, capped, biased, zero_where(n, hidden, weights)?];
        match hidden {
            // Zeroing last leaves the merge next to the attention, which absorbs it.
            Some(hidden) if self.merges_heads && n.shape(hidden)?[1].is(1) => {
                let (merged, tokens) = (n.merge_heads(output)?, n.regroup(hidden, [0..1, 2..3, 0..0])?);
                output = zero_where(n, Some(tokens), merged)?;
            }
            _ => {
                output = zero_where(n, hidden, output)?;
                output = if self.merges_heads { n.merge_heads(output)? } else { output };
            }
        }
        Ok(Attended { output, stages })
    }
}
