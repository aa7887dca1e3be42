//! The standard `Attention` operator.

use super::heads::{self, Scoring, after_past, by_head, count};
use super::masks::{Band, additive, per_sequence};
use crate::node::Node;
use crate::ops::Results;
use crate::ops::positions::{is_zero, slab};
use anyhow::{Context, Result, ensure};
use qfuse_ir::{Binary, DType, Op, Value};

/// The mask as a bias. One that is shorter than the keys hides the rest.
fn given_bias(n: &mut Node, mask: Value, k: Value) -> Result<Value> {
    let is_boolean = n[mask].dtype == DType::Bool;
    let mask = if is_boolean { additive(n, mask, f32::NEG_INFINITY)? } else { n.cast(mask, DType::F32)? };
    let rank = n.rank(mask)?;
    if rank == 0 {
        return Ok(mask);
    }
    let (keys, length) = (n.size_of(k, 2..3)?, n.size_of(mask, rank - 1..rank)?);
    let missing = n.binary(Binary::Sub, keys, length)?;
    if is_zero(n, missing) {
        return Ok(mask);
    }
    let lowest = n.scalar(DType::F32, f64::NEG_INFINITY)?;
    let hidden = slab(n, lowest, mask, rank - 1, missing)?;
    n.apply(Op::Concat(rank - 1), &[mask, hidden])
}

fn window(n: &mut Node, name: &str) -> Result<Option<usize>> {
    let size = n.int(name)?.unwrap_or(-1);
    ensure!(size >= -1, "its {name} is {size}");
    Ok(usize::try_from(size).ok())
}

fn band(n: &mut Node, q: Value, past: Option<Value>) -> Result<Band> {
    let (before, after) = (window(n, "left_window_size")?, window(n, "right_window_size")?);
    let after = if n.flag("is_causal", false)? { Some(0) } else { after };
    let Some(lengths) = n.optional(6) else {
        return Ok(Band { offset: past.map(|past| n.size_of(past, 2..3)).transpose()?, before, after, length: None });
    };
    ensure!(past.is_none(), "it has both a past and nonpad_kv_seqlen");
    // The queries are the last of the keys that are not padding.
    let (length, queries) = (per_sequence(n, lengths, q)?, n.size_of(q, 2..3)?);
    Ok(Band { offset: Some(n.binary(Binary::Sub, length, queries)?), before, after, length: Some(length) })
}

pub(super) fn attention(n: &mut Node) -> Results {
    ensure!(n.dtype("softmax_precision")?.is_none_or(DType::is_float), "its softmax_precision must be a float type");
    let (query_heads, key_heads, past) = (count(n, "q_num_heads")?, count(n, "kv_num_heads")?, heads::past(n, 4)?);
    let q = by_head(n, n.input(0)?, query_heads)?;
    let (k, v) = (by_head(n, n.input(1)?, key_heads)?, by_head(n, n.input(2)?, key_heads)?);
    let (k, v) = (after_past(n, past[0], k)?, after_past(n, past[1], v)?);

    let (band, given) = (band(n, q, past[0])?, n.optional(3).map(|mask| given_bias(n, mask, k)).transpose()?);
    let scoring = Scoring {
        scale: n.float("scale")?,
        softcap: n.float("softcap")?,
        bias: band.bias(n, q, k, given)?,
        may_hide_rows: given.is_some() || band.before.is_some() || band.length.is_some(),
        merges_heads: n.rank(n.input(0)?)? == 3,
    };
    let attended = scoring.attend(n, [q, k, v])?;
    let stage = attended.stages.get(count(n, "qk_matmul_output_mode")?.unwrap_or(0));
    Ok(vec![attended.output, k, v, *stage.context("its qk_matmul_output_mode is unknown")?])
}
