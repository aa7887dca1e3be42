//! The short depthwise convolution with which state-space models mix neighbouring tokens.

use super::Results;
use super::positions::{shaped_like, size, slab, upright};
use crate::node::Node;
use crate::term::term;
use anyhow::{Context, bail};
use qfuse_ir::{Binary, Op, Tensor, Unary};

/// Each tap is a product of its own.
const MOST_TAPS: usize = 1024;

pub(super) fn convolution_with_state(n: &mut Node) -> Results {
    let (x, weights) = (n.input(0)?, n.input(1)?);
    let taps = match (n.rank(x)?, &n.shape(weights)?[..]) {
        (3, [_, one, taps]) if one.is(1) => taps.size().filter(|taps| (1..=MOST_TAPS).contains(taps)),
        _ => None,
    };
    let taps =
        taps.with_context(|| format!("it needs an input of rank 3, and 1 to {MOST_TAPS} taps a channel"))? as i64;
    let dilation = n.int("dilation")?.unwrap_or(1);
    let history = dilation.checked_mul(taps - 1).filter(|_| dilation > 0).context("its dilation is out of range")?;
    let (history, zero) = (n.sizes([history])?, n.builder.scalar(n[x].dtype, 0.0)?);
    let blank = slab(n, zero, x, 2, history)?;
    let past = match n.optional(3) {
        Some(past) => shaped_like(n, past, blank)?,
        None => blank,
    };
    let (padded, length) = (n.apply(Op::Concat(2), &[past, x])?, size(n, x, 2)?);
    let stretch = |n: &mut Node, start, length| {
        let end = n.binary(Binary::Add, start, length)?;
        n.apply(Op::Slice { axis: 2, step: 1 }, &[padded, start, end])
    };
    let mut sum = n.optional(2).map(|bias| upright(n, bias, 1)).transpose()?;
    for tap in 0..taps {
        let (start, tap) = (n.sizes([tap * dilation])?, n.tensor(Tensor::scalar(tap))?);
        let product = (term(stretch(n, start, length)?) * n.apply(Op::Gather(2), &[weights, tap])?).build(n)?;
        sum = Some(n.maybe(Binary::Add, product, sum)?);
    }
    let sum = sum.context("it has no taps")?;
    let y = match n.string("activation")?.as_deref() {
        None | Some("none") => sum,
        Some("silu" | "swish") => n.unary(Unary::Silu, sum)?,
        Some(other) => bail!("the activation '{other}' is unknown"),
    };
    Ok(vec![y, stretch(n, length, history)?])
}
