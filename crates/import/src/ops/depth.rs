//! Moves between the channels of an image and square blocks of its pixels.

use super::Results;
use super::positions::sizes;
use crate::node::Node;
use crate::term::{Term, term};
use anyhow::{Context, Result, bail};
use itertools::Itertools;
use qfuse_ir::{Op, Value};

/// The four sizes of the image, the side of a block, and whether a channel's blocks stay together.
fn read(n: &mut Node) -> Result<([Term; 4], Term, bool)> {
    let x = n.input(0)?;
    let sizes = sizes(n, x)?.into_iter().map(term).collect_array().context("its input must have rank 4")?;
    let side = n.int("blocksize")?.filter(|&side| side > 0).context("it needs a positive blocksize")?;
    let channel_first = match n.string("mode")?.as_deref() {
        None | Some("DCR") => false,
        Some("CRD") => true,
        Some(other) => bail!("the mode '{other}' is unknown"),
    };
    Ok((sizes, term(n.sizes([side])?), channel_first))
}

fn rearranged(n: &mut Node, split: [&Term; 6], order: [usize; 6], joined: [std::ops::Range<usize>; 4]) -> Results {
    let (x, parts): (_, Vec<Value>) = (n.input(0)?, split.iter().map(|size| size.build(n)).try_collect()?);
    let split = n.reshape(x, &parts)?;
    let moved = n.apply(Op::Transpose(order.into()), &[split])?;
    Ok(vec![n.regroup(moved, joined)?])
}

pub(super) fn depth_to_space(n: &mut Node) -> Results {
    let ([batch, depth, height, width], side, channel_first) = read(n)?;
    let channels = depth / (&side * &side);
    let (split, order) = match channel_first {
        true => ([&batch, &channels, &side, &side, &height, &width], [0, 1, 4, 2, 5, 3]),
        false => ([&batch, &side, &side, &channels, &height, &width], [0, 3, 4, 1, 5, 2]),
    };
    rearranged(n, split, order, [0..1, 1..2, 2..4, 4..6])
}

pub(super) fn space_to_depth(n: &mut Node) -> Results {
    let ([batch, channels, height, width], side, channel_first) = read(n)?;
    let order = if channel_first { [0, 1, 3, 5, 2, 4] } else { [0, 3, 5, 1, 2, 4] };
    let split = [&batch, &channels, &(height / &side), &side, &(width / &side), &side];
    rearranged(n, split, order, [0..1, 1..4, 4..5, 5..6])
}
