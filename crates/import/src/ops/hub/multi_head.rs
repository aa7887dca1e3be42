//! ONNX Runtime's `Attention`, `QAttention` and `MultiHeadAttention`, which mask alike.

use super::heads::{self, Scoring, after_past, by_head, required_count, slice, unpack, width};
use super::masks::{Band, additive, join, per_sequence};
use super::quantized::scaled_product;
use crate::node::Node;
use crate::ops::Results;
use crate::ops::positions::positions;
use crate::ops::quantization::Coded;
use crate::ops::shape::without_axes;
use anyhow::{Context, Result, bail, ensure};
use qfuse_ir::{Binary, DType, Op, Value};

/// For a vector of each sequence's end, which a start for each may follow.
fn between_bounds(n: &mut Node, bounds: Value, k: Value) -> Result<Value> {
    let columns = positions(n, k, 2)?;
    if n.shape(bounds)?[0].same(&n.shape(k)?[0]) {
        let ends = per_sequence(n, bounds, k)?;
        return n.binary(Binary::Less, columns, ends);
    }
    // Only the call may tell whether there are starts, so a row of zeros stands by.
    let parts = [n.sizes([-1i64])?, n.size_of(k, 0..1)?];
    let rows = n.reshape(bounds, &parts)?;
    let zeros = n.with_number(Binary::Mul, rows, 0.0)?;
    let rows = n.apply(Op::Concat(0), &[rows, zeros])?;
    let mut row = |index| n.element(rows, index).and_then(|row| per_sequence(n, row, k));
    let (ends, starts) = (row(0)?, row(1)?);
    let (early, late) = (n.binary(Binary::Less, columns, ends)?, n.binary(Binary::LessOrEqual, starts, columns)?);
    n.binary(Binary::And, early, late)
}

/// Which keys are not padding.
fn real_keys(n: &mut Node, mask: Value, k: Value) -> Result<Value> {
    let flags = match n.rank(mask)? {
        1 => return between_bounds(n, mask, k),
        2 => n.regroup(mask, [0..1, 0..0, 0..0, 1..2])?,
        3 => n.regroup(mask, [0..1, 0..0, 1..2, 2..3])?,
        rank => bail!("a mask of rank {rank} is not supported"),
    };
    let zero = n.builder.scalar(n[flags].dtype, 0.0)?;
    n.binary(Binary::Less, zero, flags)
}

/// What the three operators take besides queries, keys and values.
struct Surroundings {
    heads: usize,
    past: [Option<Value>; 2],
    mask: Option<Value>,
    bias: Option<Value>,
}

impl Surroundings {
    fn causal_offset(&self, n: &mut Node, q: Value, k: Value) -> Result<Option<Value>> {
        let past = self.past[0].map(|past| n.size_of(past, 2..3)).transpose()?;
        let (queries, keys) = (n.size_of(q, 2..3)?, n.size_of(k, 2..3)?);
        if n.maybe(Binary::Add, queries, past)? == keys {
            return Ok(past);
        }
        // The last query sees every key, even where there are more new keys than queries.
        let (rows, last) = (positions(n, q, 2)?, n.with_number(Binary::Sub, queries, 1.0)?);
        let rows = n.regroup(rows, [0..1, 0..0])?;
        let operands = [n.binary(Binary::Equal, rows, last)?, keys, past.map_or_else(|| n.sizes([0usize]), Ok)?];
        n.apply(Op::Where, &operands).map(Some)
    }

    fn masking(&self, n: &mut Node, q: Value, k: Value) -> Result<Option<Value>> {
        let fill = n.float("mask_filter_value")?.unwrap_or(-10000.0);
        let padding =
            self.mask.map(|mask| real_keys(n, mask, k).and_then(|real| additive(n, real, fill))).transpose()?;
        if !n.flag("unidirectional", false)? {
            return Ok(padding);
        }
        let causal = Band { offset: self.causal_offset(n, q, k)?, after: Some(0), ..Band::default() };
        let (Some(padding), Some(earlier)) = (padding, causal.allowed(n, q, k)?) else {
            return causal.bias(n, q, k, None);
        };
        // A finite value in place of the padding's, which decides what a query that sees only padding gets.
        let lowest = n.scalar(DType::F32, f32::MIN.into())?;
        n.apply(Op::Where, &[earlier, padding, lowest]).map(Some)
    }

    /// Gives the output, and the keys and values with their past.
    fn attend(&self, n: &mut Node, [q, k, v]: [Value; 3]) -> Result<[Value; 3]> {
        let heads = Some(self.heads);
        let (q, k, v) = (by_head(n, q, heads)?, by_head(n, k, heads)?, by_head(n, v, heads)?);
        let (k, v) = (after_past(n, self.past[0], k)?, after_past(n, self.past[1], v)?);
        let masking = self.masking(n, q, k)?;
        let scoring = Scoring {
            scale: n.float("scale")?.filter(|&scale| scale != 0.0),
            bias: join(n, Binary::Add, [masking, self.bias])?,
            merges_heads: true,
            ..Scoring::default()
        };
        Ok([scoring.attend(n, [q, k, v])?.output, k, v])
    }
}

fn packed_widths(n: &mut Node, packed: Value) -> Result<[usize; 3]> {
    let Some(sizes) = n.ints("qkv_hidden_sizes")? else { return Ok([width(n, packed)? / 3; 3]) };
    let sizes: Option<Vec<usize>> = sizes.into_iter().map(|size| size.try_into().ok()).collect();
    sizes.and_then(|sizes| sizes.try_into().ok()).context("its qkv_hidden_sizes must be three sizes")
}

/// Continues from the product of the input and the weights. The past and the present stack keys on values.
fn from_product(n: &mut Node, product: Value, [mask, past, bias]: [Option<Value>; 3]) -> Results {
    for option in ["do_rotary", "past_present_share_buffer"] {
        ensure!(!n.flag(option, false)?, "{option} is not supported");
    }
    n.ignore(&["rotary_embedding_dim"]);
    ensure!(n.rank(product)? == 3, "its input must have rank 3");
    let (packed, widths) = (n.builder.maybe(Binary::Add, product, n.optional(2))?, packed_widths(n, product)?);
    let parts = unpack(n, packed, widths)?;
    let mut half = |index: usize| {
        past.map(|past| slice(n, past, 0, index..index + 1).and_then(|half| without_axes(n, half, &[0]))).transpose()
    };
    let past = [half(0)?, half(1)?];
    let [output, k, v] = Surroundings { heads: required_count(n, "num_heads")?, past, mask, bias }.attend(n, parts)?;
    if !n.wants_output(1) {
        return Ok(vec![output]);
    }
    let stackable = [0..0, 0..1, 1..2, 2..3, 3..4];
    let halves = [n.regroup(k, stackable.clone())?, n.regroup(v, stackable)?];
    Ok(vec![output, n.apply(Op::Concat(0), &halves)?])
}

pub(super) fn projected(n: &mut Node) -> Results {
    let operands = [n.input(0)?, n.input(1)?];
    let product = n.apply(Op::Matmul, &operands)?;
    from_product(n, product, [3, 4, 5].map(|input| n.optional(input)))
}

pub(super) fn quantized(n: &mut Node) -> Results {
    let x = Coded { x: n.input(0)?, scale: n.input(3)?, zero: n.optional(6) };
    let weights = Coded { x: n.input(1)?, scale: n.input(4)?, zero: n.optional(7) };
    let product = scaled_product(n, x, weights)?;
    from_product(n, product, [n.optional(5), n.optional(8), None])
}

pub(super) fn separate(n: &mut Node) -> Results {
    ensure!(n.optional(8).or(n.optional(9)).is_none(), "a past that shares the present's buffer is not supported");
    let is_packed = n.optional(1).and(n.optional(2)).is_none();
    ensure!(!is_packed && n.rank(n.input(0)?)? == 3, "packed queries, keys and values are not supported");
    let (heads, mut parts) = (required_count(n, "num_heads")?, [n.input(0)?, n.input(1)?, n.input(2)?]);
    if let Some(bias) = n.optional(3) {
        let (query, whole) = (width(n, parts[0])?, width(n, bias)?);
        let biases = unpack(n, bias, [query, query, whole.saturating_sub(2 * query)])?;
        for (part, bias) in parts.iter_mut().zip(biases) {
            // Keys and values that come by head are from a cache, and have their bias.
            if n.rank(*part)? == 3 {
                *part = n.binary(Binary::Add, *part, bias)?;
            }
        }
    }
    let surroundings = Surroundings { heads, past: heads::past(n, 6)?, mask: n.optional(4), bias: n.optional(5) };
    Ok(surroundings.attend(n, parts)?.into())
}
