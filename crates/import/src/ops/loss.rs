//! Classification losses.

use super::Results;
use super::axes::Axes;
use super::indexing::pick_along;
use super::norm::log_probabilities;
use super::positions::{shaped_like, with_axis};
use crate::node::Node;
use crate::term::{Term, term};
use anyhow::{Result, bail, ensure};
use qfuse_ir::{DType, Op, Reduction, Value};

fn total(n: &mut Node, x: Term, rank: usize) -> Result<Term> {
    let sum = Axes::Fixed((0..rank).collect()).reduce(n, Reduction::Sum, x)?.build(n)?;
    n.reshape(sum, &[]).map(term)
}

fn loss(n: &mut Node, log_probabilities: Value) -> Result<Value> {
    let (labels, dtype) = (n.input(1)?, n[log_probabilities].dtype);
    let (rank, classes) = (n.rank(labels)?, term(labels).cast(DType::I64));
    ensure!(rank > 0, "its labels have no batch axis");
    let counts = match n.int("ignore_index")? {
        Some(ignored) => classes.equals(n.sizes([ignored])?).inverted(),
        None => classes.equals(&classes),
    };
    let classes = counts.select(&classes, 0).build(n)?;
    let column = with_axis(n, classes, 1)?;
    let picked = pick_along(n, log_probabilities, column, 1)?;
    let weights = match n.optional(2) {
        Some(weights) => counts.select(n.apply(Op::Gather(0), &[weights, classes])?, 0),
        None => counts.cast(dtype),
    };
    let losses = counts.select(term(shaped_like(n, picked, labels)?).negated() * &weights, 0);
    match n.string("reduction")?.as_deref() {
        None | Some("mean") => total(n, losses, rank)? / total(n, weights, rank)?,
        Some("sum") => total(n, losses, rank)?,
        Some("none") => losses,
        Some(other) => bail!("the reduction '{other}' is unknown"),
    }
    .build(n)
}

pub(super) fn negative_log_likelihood(n: &mut Node) -> Results {
    Ok(vec![loss(n, n.input(0)?)?])
}

pub(super) fn softmax_cross_entropy(n: &mut Node) -> Results {
    let logs = log_probabilities(n, n.input(0)?, 1)?;
    Ok(vec![loss(n, logs)?, logs])
}
