//! Compares outputs row by row, leaving out the rows of padding tokens.

use qfuse_ir::{Feed, Graph, Op, Tensor};
use std::ops::AddAssign;

/// What equal outputs report.
pub const EXACT_DB: f64 = 300.0;

/// Finds padding by the inputs of zeros and ones that attention masks are made from.
pub struct Padding(Vec<String>);

impl Padding {
    /// For a graph whose attentions have been recognised.
    pub fn new(graph: &Graph) -> Self {
        let attentions = graph.nodes().filter(|&node| matches!(graph[node].op, Op::Attention(_)));
        let needed = graph.needed_by(attentions.filter_map(|node| graph.operands(node)[3]));
        Self(graph.inputs().filter(|(node, _)| needed[node.index()]).map(|(_, port)| port.name.clone()).collect())
    }

    /// The indices of the rows of a tensor of `shape`, along its last axis, that belong to real tokens.
    pub fn real_rows(&self, feed: &Feed, shape: &[usize]) -> Vec<usize> {
        let rows = 0..shape.iter().rev().skip(1).product();
        let (&[batch, tokens, _] | &[batch, _, tokens, _]) = shape else { return rows.collect() };
        let has_tokens = feed.iter().any(|(_, tensor)| tensor.shape() == [batch, tokens]);
        let masks = feed.iter().filter(|(name, mask)| {
            self.0.contains(name) && matches!(*mask.shape(), [own, all] if own == batch && all >= tokens)
        });
        let is_mask =
            |values: &Vec<f64>| values.iter().all(|&value| value == 0.0 || value == 1.0) && values.contains(&1.0);
        let Some(mask) = masks.map(|(_, mask)| mask.to_f64()).find(is_mask).filter(|_| has_tokens) else {
            return rows.collect();
        };
        // With a cache, the mask covers the past too.
        let (all, each) = (mask.len() / batch, rows.len() / batch);
        rows.filter(|row| mask[row / each * all + all - tokens + row % tokens] == 1.0).collect()
    }

    /// Visits the real rows of two tensors of one shape, as f64, with their index.
    pub fn pairs(&self, feed: &Feed, got: &Tensor, wanted: &Tensor, mut visit: impl FnMut(usize, &[f64], &[f64])) {
        let width = wanted.shape().last().copied().unwrap_or(1);
        let flat =
            |tensor: &Tensor| tensor.reshaped(&[wanted.count() / width.max(1), width]).ok().filter(|_| width > 0);
        let Some((got, wanted_rows)) = flat(got).zip(flat(wanted)) else { return };
        for row in self.real_rows(feed, wanted.shape()) {
            visit(row, &got.rows(row..row + 1).to_f64(), &wanted_rows.rows(row..row + 1).to_f64());
        }
    }
}

/// Sums of squares, as they are and with each row's mean taken off.
#[derive(Clone, Copy, Debug, Default)]
pub struct Noise {
    signal: [f64; 2],
    noise: [f64; 2],
}

impl Noise {
    /// Values that are equal, or both NaN, add no noise.
    pub fn of(got: &[f64], wanted: &[f64]) -> Self {
        let squares = |values: &mut dyn Iterator<Item = f64>| {
            let (sum, squares) =
                values.fold((0.0, 0.0), |(sum, squares), value| (sum + value, squares + value * value));
            [squares, if wanted.len() > 1 { squares - sum * sum / wanted.len() as f64 } else { squares }]
        };
        let error = |(got, wanted): (&f64, &f64)| {
            if got == wanted || got.is_nan() && wanted.is_nan() { 0.0 } else { got - wanted }
        };
        let signal = squares(&mut wanted.iter().copied().filter(|value| value.is_finite()));
        Self { signal, noise: squares(&mut got.iter().zip(wanted).map(error)) }
    }

    pub fn between(padding: &Padding, feed: &Feed, got: &Tensor, wanted: &Tensor) -> Self {
        let mut total = Self::default();
        if got.shape() != wanted.shape() {
            total.noise = [f64::INFINITY; 2];
        }
        padding.pairs(feed, got, wanted, |_, got, wanted| total += Self::of(got, wanted));
        total
    }

    /// Noise over signal, the worse of the two ways. Logits can have a large mean, which hides errors that a softmax sees.
    pub fn ratio(self) -> f64 {
        let ratio = |way: usize| if self.noise[way] <= 0.0 { 0.0 } else { self.noise[way] / self.signal[way].max(0.0) };
        [0, 1]
            .map(ratio)
            .into_iter()
            .map(|ratio| if ratio.is_nan() { f64::INFINITY } else { ratio })
            .fold(0.0, f64::max)
    }

    pub fn db(self) -> f64 {
        decibels(self.ratio())
    }
}

pub fn decibels(ratio: f64) -> f64 {
    (-10.0 * ratio.log10()).clamp(-EXACT_DB, EXACT_DB)
}

impl AddAssign for Noise {
    fn add_assign(&mut self, other: Self) {
        for way in 0..2 {
            self.signal[way] += other.signal[way];
            self.noise[way] += other.noise[way];
        }
    }
}

/// Inputs with the float graph's outputs for them.
pub struct Probe {
    pub feed: Feed,
    pub outputs: Vec<Tensor>,
}

/// The noise of each float output that `run` gives, over all probes. Other outputs have none.
pub(crate) fn noise(
    padding: &Padding,
    probes: &[Probe],
    run: impl Fn(&Feed) -> anyhow::Result<Vec<Tensor>>,
) -> anyhow::Result<Vec<Noise>> {
    let mut totals = vec![Noise::default(); probes.first().map_or(0, |probe| probe.outputs.len())];
    for Probe { feed, outputs } in probes {
        for ((total, got), wanted) in
            totals.iter_mut().zip(run(feed)?).zip(outputs).filter(|(_, wanted)| wanted.dtype().is_float())
        {
            *total += Noise::between(padding, feed, &got, wanted);
        }
    }
    Ok(totals)
}

pub(crate) fn worst(noises: &[Noise]) -> f64 {
    noises.iter().map(|noise| noise.ratio()).fold(0.0, f64::max)
}
