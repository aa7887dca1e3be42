//! Einstein sums as transposes, sums and matrix products, which the ordinary rules then fuse.

use super::Results;
use super::axes::Axes;
use super::positions::sizes;
use crate::node::Node;
use crate::term::term;
use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use qfuse_ir::{Op, Reduction, Value};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Label {
    /// An axis under an ellipsis, by its distance from the ellipsis's end.
    Elided(std::cmp::Reverse<usize>),
    Letter(char),
}

struct Operand {
    value: Value,
    labels: Vec<Label>,
}

/// The labels of a term whose ellipsis, if it has one, stands for `elided(number of letters)` axes.
fn labels(term: &str, elided: impl FnOnce(usize) -> usize) -> Result<Vec<Label>> {
    let (before, after) = term.split_once("...").unwrap_or((term, ""));
    let is_letters = before.chars().chain(after.chars()).all(|letter| letter.is_ascii_alphabetic());
    ensure!(is_letters, "'{term}' is no term of an equation");
    let count = if term.contains("...") { elided(before.len() + after.len()) } else { 0 };
    let middle = (0..count).rev().map(|distance| Label::Elided(std::cmp::Reverse(distance)));
    let labels = before.chars().map(Label::Letter).chain(middle).chain(after.chars().map(Label::Letter)).collect_vec();
    ensure!(labels.iter().all_unique(), "a letter is repeated within '{term}'");
    Ok(labels)
}

impl Operand {
    fn those(&self, wanted: impl Fn(&Label) -> bool) -> Vec<Label> {
        self.labels.iter().copied().filter(wanted).collect()
    }

    /// Sums over the axes that are not in `order`, and puts the others in it.
    fn arranged(&self, n: &mut Node, order: &[Label]) -> Result<Value> {
        let summed = Axes::Fixed(self.labels.iter().positions(|label| !order.contains(label)).collect());
        let sum = summed.reduce(n, Reduction::Sum, term(self.value))?.build(n)?;
        let (sum, kept) = (summed.squeeze(n, sum)?, self.those(|label| order.contains(label)));
        let order = order.iter().map(|label| kept.iter().position(|own| own == label)).collect::<Option<_>>();
        n.apply(Op::Transpose(order.context("its result has a letter that no operand has")?), &[sum])
    }

    /// The product with `other`, summed over the axes that are not `needed` later.
    fn times(&self, n: &mut Node, other: &Self, needed: &[Label]) -> Result<Self> {
        let batch = self.those(|label| other.labels.contains(label) && needed.contains(label));
        let inner = self.those(|label| other.labels.contains(label) && !needed.contains(label));
        let rows = self.those(|label| !other.labels.contains(label) && needed.contains(label));
        let columns = other.those(|label| !self.labels.contains(label) && needed.contains(label));
        let a = self.arranged(n, &[&batch[..], &rows, &inner].concat())?;
        let b = other.arranged(n, &[&batch[..], &inner, &columns].concat())?;
        let first = batch.len();
        let mut matrices = |x: Value, tall: usize| {
            let (middle, rank) = (first + tall, n.rank(x)?);
            n.regroup(x, (0..first).map(|axis| axis..axis + 1).chain([first..middle, middle..rank]))
        };
        // Against one matrix, rows need no merging, and the product stays a plain layer.
        let is_layer = batch.is_empty() && !rows.is_empty() && inner.len() == 1;
        let operands = [if is_layer { a } else { matrices(a, rows.len())? }, matrices(b, inner.len())?];
        let product = n.apply(Op::Matmul, &operands)?;
        let (own, of_a, of_b) = (sizes(n, product)?, sizes(n, a)?, sizes(n, b)?);
        let parts = [&own[..first], &of_a[first..first + rows.len()], &of_b[first + inner.len()..]].concat();
        Ok(Self { value: n.reshape(product, &parts)?, labels: [batch, rows, columns].concat() })
    }
}

pub(super) fn einsum(n: &mut Node) -> Results {
    let equation = n.string("equation")?.context("it has no equation")?.replace(' ', "");
    let (terms, result) = equation.split_once("->").map_or((&equation[..], None), |(left, right)| (left, Some(right)));
    ensure!(terms.split(',').count() == n.inputs.len(), "its equation needs one term for each input");
    let mut operands = vec![];
    for (index, term) in terms.split(',').enumerate() {
        let value = n.input(index)?;
        let rank = n.rank(value)?;
        let labels = labels(term, |letters| rank.saturating_sub(letters))?;
        ensure!(labels.len() == rank, "the term '{term}' does not fit rank {rank}");
        operands.push(Operand { value, labels });
    }
    let counts = operands.iter().flat_map(|operand| operand.labels.iter().copied()).counts();
    let is_elided = |label: &Label| matches!(label, Label::Elided(_));
    let result = match result {
        Some(term) => labels(term, |_| counts.keys().filter(|label| is_elided(label)).count())?,
        None => counts.keys().copied().filter(|label| is_elided(label) || counts[label] == 1).sorted().collect(),
    };
    let mut product = operands.remove(0);
    for (index, operand) in operands.iter().enumerate() {
        let later = operands[index + 1..].iter().flat_map(|later| &later.labels);
        product = product.times(n, operand, &later.chain(&result).copied().collect_vec())?;
    }
    Ok(vec![product.arranged(n, &result)?])
}
