//! Rotary position embedding, spelled as Hugging Face's exports spell it: `x·cos + turned(x)·sin`.

use super::heads::{by_head, count, slice, width};
use crate::node::Node;
use crate::ops::Results;
use crate::ops::positions::positions;
use crate::ops::shape::repeat;
use anyhow::{Result, ensure};
use qfuse_ir::{Binary, Op, Unary, Value};

/// The cosine and the sine for each pair of channels, as `[B or 1, L, pairs]`.
#[derive(Clone, Copy)]
pub(super) struct Angles([Value; 2]);

impl Angles {
    pub fn at(n: &mut Node, [cos, sin]: [Value; 2], positions: Value) -> Result<Self> {
        Ok(Self([n.apply(Op::Gather(0), &[cos, positions])?, n.apply(Op::Gather(0), &[sin, positions])?]))
    }

    fn channels(self, n: &Node) -> Result<usize> {
        Ok(2 * width(n, self.0[0])?)
    }
}

/// `(a, b)` to `(-b, a)`, for the two halves of the last axis.
fn turned(n: &mut Node, x: Value) -> Result<Value> {
    let (whole, axis) = (width(n, x)?, n.rank(x)? - 1);
    let (first, second) = (slice(n, x, axis, 0..whole / 2)?, slice(n, x, axis, whole / 2..whole)?);
    let negated = n.unary(Unary::Neg, second)?;
    n.apply(Op::Concat(axis), &[negated, first])
}

/// Rotates the first channels of `[B, H, L, D]`, as many as there are angles for.
pub(super) fn rotate(n: &mut Node, x: Value, angles: Angles, interleaved: bool) -> Result<Value> {
    let (size, channels) = (width(n, x)?, angles.channels(n)?);
    ensure!(channels <= size, "it has angles for {channels} channels, but heads of {size}");
    let rotating = slice(n, x, 3, 0..channels)?;
    let turned = if interleaved {
        let pairs = n.split_last_axis(rotating, channels / 2, 2)?;
        let pairs = turned(n, pairs)?;
        n.regroup(pairs, [0..1, 1..2, 2..3, 3..5])?
    } else {
        turned(n, rotating)?
    };
    let mut times = |x: Value, factors: Value| {
        ensure!(n.rank(factors)? == 3, "it needs cosines and sines for each token of each sequence");
        let twice = n.sizes([2usize])?;
        let factors =
            if interleaved { repeat(n, factors, 2, twice, false)? } else { n.apply(Op::Concat(2), &[factors; 2])? };
        let factors = n.regroup(factors, [0..1, 0..0, 1..2, 2..3])?;
        n.binary(Binary::Mul, x, factors)
    };
    let terms = [times(rotating, angles.0[0])?, times(turned, angles.0[1])?];
    let rotated = n.apply(Op::Binary(Binary::Add), &terms)?;
    if channels == size {
        return Ok(rotated);
    }
    let rest = slice(n, x, 3, channels..size)?;
    n.apply(Op::Concat(3), &[rotated, rest])
}

fn embedding(n: &mut Node, heads: Option<usize>, angles: Angles) -> Results {
    let (input, interleaved) = (n.input(0)?, n.flag("interleaved", false)?);
    let x = by_head(n, input, heads)?;
    let (wanted, given) = (count(n, "rotary_embedding_dim")?.map_or_else(|| width(n, x), Ok)?, angles.channels(n)?);
    ensure!(wanted == given, "it rotates {wanted} channels, but has angles for {given}");
    let rotated = rotate(n, x, angles, interleaved)?;
    Ok(vec![if n.rank(input)? == 3 { n.merge_heads(rotated)? } else { rotated }])
}

pub(super) fn standard(n: &mut Node) -> Results {
    let (caches, heads) = ([n.input(1)?, n.input(2)?], count(n, "num_heads")?);
    let angles = n.optional(3).map_or(Ok(Angles(caches)), |positions| Angles::at(n, caches, positions))?;
    embedding(n, heads, angles)
}

pub(super) fn contrib(n: &mut Node) -> Results {
    ensure!(!n.flag("is_packed_batching", false)?, "is_packed_batching is not supported");
    ensure!(n.float("scale")?.is_none_or(|scale| scale == 1.0), "a scale is not supported");
    let (x, mut at) = (n.input(0)?, n.input(1)?);
    if n.rank(at)? < 2 {
        // One number is the position of the first token.
        let tokens = n.rank(x)?.saturating_sub(2);
        let (first, steps) = (n.reshape(at, &[])?, positions(n, x, tokens)?);
        at = n.binary(Binary::Add, first, steps)?;
        at = n.regroup(at, [0..0, 0..1])?;
    }
    let angles = Angles::at(n, [n.input(2)?, n.input(3)?], at)?;
    let heads = count(n, "num_heads")?.or(width(n, x)?.checked_div(angles.channels(n)?));
    embedding(n, heads, angles)
}
