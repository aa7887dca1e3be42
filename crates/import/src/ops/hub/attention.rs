//! The `Attention` operator, spelled out so that the same rules fuse it as fuse any other attention.

use crate::node::Node;
use crate::ops::Results;
use crate::ops::shape::repeat;
use anyhow::{Context, Result, bail, ensure};
use qfuse_ir::{Binary, DType, Op, Unary, Value};

/// `[B, L, H·D]` to `[B, H, L, D]`. An input of rank 4 is that already.
fn by_head(n: &mut Node, input: usize, heads: Option<i64>) -> Result<Value> {
    let x = n.input(input)?;
    match &n.shape(x)?[..] {
        [_, _, _, _] => Ok(x),
        [_, _, width] => {
            let heads =
                heads.and_then(|heads| usize::try_from(heads).ok()).context("it does not give its numbers of heads")?;
            let width = width.divided_by(&heads.into()).and_then(|width| width.size());
            let split =
                n.split_last_axis(x, heads, width.context("its width must be a fixed multiple of its heads")?)?;
            n.swap_axes(split, 3, 2)
        }
        _ => bail!("input {input} must have rank 3 or 4"),
    }
}

/// 0 where `allowed`, and -∞ elsewhere.
fn additive(n: &mut Node, allowed: Value) -> Result<Value> {
    let operands = [allowed, n.scalar(DType::F32, 0.0)?, n.scalar(DType::F32, f64::NEG_INFINITY)?];
    n.apply(Op::Where, &operands)
}

/// A mask that is shorter than the keys hides the rest.
fn padded(n: &mut Node, mask: Value, keys: Value) -> Result<Value> {
    let rank = n.rank(mask)?;
    if rank == 0 {
        return Ok(mask);
    }
    let length = n.size_of(mask, rank - 1..rank)?;
    let missing = n.binary(Binary::Sub, keys, length)?;
    if n[missing].elements.as_ref().is_some_and(|missing| missing[0].is(0)) {
        return Ok(mask);
    }
    let mut sizes = (0..rank - 1).map(|axis| n.size_of(mask, axis..axis + 1)).collect::<Result<Vec<_>>>()?;
    sizes.push(missing);
    let operands = [n.scalar(DType::F32, f64::NEG_INFINITY)?, n.apply(Op::Concat(0), &sizes)?];
    let hidden = n.apply(Op::Expand, &operands)?;
    n.apply(Op::Concat(rank - 1), &[mask, hidden])
}

fn positions(n: &mut Node, count: Value) -> Result<Value> {
    let operands = [n.scalar(DType::I64, 0.0)?, count, n.scalar(DType::I64, 1.0)?];
    n.apply(Op::Range, &operands)
}

/// Hides each key that lies after its query, whose position is moved on by the length of the past.
fn causal(n: &mut Node, queries: Value, keys: Value) -> Result<Value> {
    let past = n.optional(4).map(|past| n.size_of(past, 2..3)).transpose()?;
    let (rows, columns) = (positions(n, queries)?, positions(n, keys)?);
    let rows = n.maybe(Binary::Add, rows, past)?;
    let rows = n.regroup(rows, [0..1, 0..0])?;
    let allowed = n.binary(Binary::LessOrEqual, columns, rows)?;
    additive(n, allowed)
}

fn bias(n: &mut Node, q: Value, k: Value) -> Result<Option<Value>> {
    let (queries, keys) = (n.size_of(q, 2..3)?, n.size_of(k, 2..3)?);
    let given = n.optional(3).map(|mask| {
        let mask = if n[mask].dtype == DType::Bool { additive(n, mask)? } else { n.cast(mask, DType::F32)? };
        padded(n, mask, keys)
    });
    let given = given.transpose()?;
    if !n.flag("is_causal", false)? {
        return Ok(given);
    }
    let causal = causal(n, queries, keys)?;
    n.maybe(Binary::Add, causal, given).map(Some)
}

pub(super) fn attention(n: &mut Node) -> Results {
    ensure!(n.optional(6).is_none(), "nonpad_kv_seqlen is not supported");
    for side in ["left_window_size", "right_window_size"] {
        ensure!(n.int(side)?.is_none_or(|size| size == -1), "{side} is not supported");
    }
    ensure!(n.dtype("softmax_precision")?.is_none_or(DType::is_float), "its softmax_precision must be a float type");
    let (query_heads, key_heads) = (n.int("q_num_heads")?, n.int("kv_num_heads")?);
    let q = by_head(n, 0, query_heads)?;
    let mut present = |input: usize| {
        let new = by_head(n, input, key_heads)?;
        n.optional(input + 3).map_or(Ok(new), |past| n.apply(Op::Concat(2), &[past, new]))
    };
    let (k, v) = (present(1)?, present(2)?);

    let (heads, shared) = (n.size_of(q, 1..2)?, n.size_of(k, 1..2)?);
    let group = n.binary(Binary::Div, heads, shared)?;
    let (keys, values) = (repeat(n, k, 1, group, false)?, repeat(n, v, 1, group, false)?);
    let keys = n.swap_axes(keys, 2, 1)?;
    let products = n.apply(Op::Matmul, &[q, keys])?;
    let scaled = match n.float("scale")? {
        Some(scale) => n.with_number(Binary::Mul, products, scale)?,
        None => {
            let depth = n.size_of(q, 3..4)?;
            let depth = n.cast(depth, DType::F32)?;
            let root = n.unary(Unary::Sqrt, depth)?;
            n.binary(Binary::Div, products, root)?
        }
    };
    let mut capped = scaled;
    if let Some(cap) = n.float("softcap")?.filter(|&cap| cap > 0.0) {
        capped = n.with_number(Binary::Div, capped, cap)?;
        capped = n.unary(Unary::Tanh, capped)?;
        capped = n.with_number(Binary::Mul, capped, cap)?;
    }
    let bias = bias(n, q, k)?;
    let masked = n.maybe(Binary::Add, capped, bias)?;
    let mut weights = n.apply(Op::Softmax, &[masked])?;
    if n.optional(3).is_some() {
        weights = n.zero_nan(weights)?;
    }
    let mut y = n.apply(Op::Matmul, &[weights, values])?;
    if n.rank(n.input(0)?)? == 3 {
        y = n.merge_heads(y)?;
    }
    let stage = usize::try_from(n.int("qk_matmul_output_mode")?.unwrap_or(0)).unwrap_or(usize::MAX);
    Ok(vec![y, k, v, *[scaled, capped, masked, weights].get(stage).context("its qk_matmul_output_mode is unknown")?])
}
