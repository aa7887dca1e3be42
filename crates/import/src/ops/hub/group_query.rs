//! ONNX Runtime's `GroupQueryAttention`. Each sequence has a length of its own, and the past may have room to spare.

use super::heads::{self, Scoring, by_head, required_count, unpack, width};
use super::masks::{Band, per_sequence};
use super::rotary::{Angles, rotate};
use crate::node::Node;
use crate::ops::Results;
use crate::ops::positions::{count_to, positions, slab};
use anyhow::{Result, ensure};
use qfuse_ir::{Binary, DType, Op, Value};

fn refuse_extras(n: &mut Node) -> Result<()> {
    let extras = ["head_sink", "k_scale", "v_scale", "q_norm_weight", "k_norm_weight", "query_seqlens"];
    for (input, name) in (11..).zip(extras) {
        ensure!(n.optional(input).is_none(), "its input {name} is not supported");
    }
    for option in ["smooth_softmax", "sliding_window_cache", "qk_output"] {
        ensure!(n.int(option)?.is_none_or(|value| value <= 0), "{option} is not supported");
    }
    for option in ["k_quant_type", "v_quant_type"] {
        ensure!(n.string(option)?.is_none_or(|kind| kind == "NONE"), "a quantized cache is not supported");
    }
    n.ignore(&["kv_cache_bit_width", "qk_norm_epsilon", "q_norm_epsilon", "k_norm_epsilon"]);
    Ok(())
}

fn new_heads(n: &mut Node) -> Result<[Value; 3]> {
    let (heads, shared, x) = (required_count(n, "num_heads")?, required_count(n, "kv_num_heads")?, n.input(0)?);
    let [q, k, v] = match n.optional(1) {
        Some(k) => [x, k, n.input(2)?],
        None => {
            let size = width(n, x)? / heads.saturating_add(shared.saturating_mul(2));
            unpack(n, x, [heads * size, shared * size, shared * size])?
        }
    };
    Ok([by_head(n, q, Some(heads))?, by_head(n, k, Some(shared))?, by_head(n, v, Some(shared))?])
}

/// Where the new tokens go.
struct Layout {
    /// The length of the longest sequence, with them.
    total: Value,
    /// Whether they are the first, in which case shorter sequences are padded at their ends.
    is_prompt: Value,
    /// How many tokens each sequence has before them, and with them, as `[B, 1, 1, 1]`.
    cached: Value,
    lengths: Value,
}

impl Layout {
    fn of(n: &mut Node, q: Value) -> Result<Self> {
        let last = per_sequence(n, n.input(5)?, q)?;
        let (lengths, new) = (n.with_number(Binary::Add, last, 1.0)?, n.size_of(q, 2..3)?);
        let (total, one) = (n.builder.cast(n.input(6)?, DType::I64)?, n.sizes([1usize])?);
        let total = n.reshape(total, &[one])?;
        let is_prompt = n.binary(Binary::Equal, total, new)?;
        let operands = [is_prompt, n.scalar(DType::I64, 0.0)?, n.binary(Binary::Sub, lengths, new)?];
        Ok(Self { total, is_prompt, cached: n.apply(Op::Where, &operands)?, lengths })
    }

    /// The new tokens' positions, as `[B, L]`.
    fn positions(&self, n: &mut Node, q: Value) -> Result<Value> {
        let steps = positions(n, q, 2)?;
        let Some(given) = n.optional(9) else {
            let first = n.regroup(self.cached, [0..1, 0..0])?;
            return n.binary(Binary::Add, first, steps);
        };
        // A prompt counts on from the first position given.
        let flat = n.builder.regroup(given, std::iter::once(0..n.rank(given)?))?;
        let first = n.element(flat, 0)?;
        let counted = n.binary(Binary::Add, first, steps)?;
        n.apply(Op::Where, &[self.is_prompt, counted, given])
    }

    /// Each sequence's cached rows, then its new ones, then zeros to the length of the longest or of the past.
    fn present(&self, n: &mut Node, past: Option<Value>, new: Value) -> Result<Value> {
        let Some(past) = past else { return Ok(new) };
        let (room, added) = (n.size_of(past, 2..3)?, n.size_of(new, 2..3)?);
        let row = [n.size_of(new, 0..1)?, n.size_of(new, 1..2)?, n.sizes([1usize])?, n.size_of(new, 3..4)?];
        let zero = n.scalar(DType::F32, 0.0)?;
        let zeros = slab(n, zero, new, 2, row[2])?;
        let rows = n.apply(Op::Concat(2), &[past, new, zeros])?;

        let length = n.binary(Binary::Max, self.total, room)?;
        let (slots, cached) = (count_to(n, length)?, n.regroup(self.cached, [0..1, 0..0, 0..0])?);
        let beyond = n.binary(Binary::Sub, slots, cached)?;
        let beyond = n.binary(Binary::Min, beyond, added)?;
        let operands = [n.binary(Binary::Less, slots, cached)?, slots, n.binary(Binary::Add, beyond, room)?];
        let sources = n.apply(Op::Where, &operands)?;

        let (heads, stride) = (n.size_of(rows, 0..2)?, n.size_of(rows, 2..3)?);
        let starts = count_to(n, heads)?;
        let starts = n.binary(Binary::Mul, starts, stride)?;
        let starts = n.reshape(starts, &row[..3])?;
        let operands = [n.regroup(rows, [0..3, 3..4])?, n.binary(Binary::Add, starts, sources)?];
        n.apply(Op::Gather(0), &operands)
    }
}

/// The part of a cache that the attention bias covers, which is not the spare room.
fn under_bias(n: &mut Node, cache: Value, new: Value) -> Result<Value> {
    let Some(bias) = n.optional(10) else { return Ok(cache) };
    let shape = [n.size_of(new, 0..1)?, n.size_of(new, 1..2)?, n.size_of(bias, 3..4)?, n.size_of(new, 3..4)?];
    let operands = [cache, n.sizes([0usize])?, shape[2]];
    let used = n.apply(Op::Slice { axis: 2, step: 1 }, &operands)?;
    n.reshape(used, &shape)
}

pub(super) fn attention(n: &mut Node) -> Results {
    refuse_extras(n)?;
    let ([mut q, mut k, v], past) = (new_heads(n)?, heads::past(n, 3)?);
    let (layout, interleaved) = (Layout::of(n, q)?, n.flag("rotary_interleaved", false)?);
    if n.flag("do_rotary", false)? {
        let positions = layout.positions(n, q)?;
        let angles = Angles::at(n, [n.input(7)?, n.input(8)?], positions)?;
        (q, k) = (rotate(n, q, angles, interleaved)?, rotate(n, k, angles, interleaved)?);
    }
    let present = [layout.present(n, past[0], k)?, layout.present(n, past[1], v)?];
    let (k, v) = (under_bias(n, present[0], k)?, under_bias(n, present[1], v)?);

    let window = n.int("local_window_size")?.unwrap_or(-1);
    ensure!(window == -1 || window > 0, "its local_window_size is {window}");
    let band = Band {
        offset: Some(layout.cached),
        // The window includes the query itself.
        before: usize::try_from(window - 1).ok(),
        after: n.flag("causal", true)?.then_some(0),
        length: Some(layout.lengths),
    };
    let scoring = Scoring {
        scale: n.float("scale")?.filter(|&scale| scale != 0.0),
        softcap: n.float("softcap")?,
        bias: band.bias(n, q, k, n.optional(10))?,
        may_hide_rows: band.before.is_some(),
        merges_heads: true,
    };
    Ok(vec![scoring.attend(n, [q, k, v])?.output, present[0], present[1]])
}
