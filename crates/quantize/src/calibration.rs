//! SmoothQuant: moves the range of loud activation channels into the weights that read them.

use crate::{float_layer, weights};
use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use qfuse_ir::{Builder, Engine, Feed, Graph, Op, Reduction, Tensor, Unary, Value};
use std::collections::HashMap;

/// No channel counts as quieter than this share of the median one. A channel that calibration found silent
/// may not be so in use, and must not then drown the others.
const QUIETEST: f32 = 0.25;

/// Calibration inputs, with a name for messages.
pub struct Batch {
    pub name: String,
    pub feed: Feed,
}

/// The largest magnitude of each channel of each activation that will be quantized.
pub struct Statistics(HashMap<Value, Vec<f32>>);

impl Statistics {
    /// Runs the float graph on one batch at a time.
    pub fn collect(graph: &Graph, batches: impl Iterator<Item = Result<Batch>>, engine: &dyn Engine) -> Result<Self> {
        let layers = graph.nodes().filter_map(|node| float_layer(graph, node));
        let activations = layers.map(|(x, _)| x).filter(|&x| graph[x].shape.is_some()).unique().collect_vec();
        let run = engine.prepare(&observing(graph, &activations, engine)?)?;
        let mut largest: Vec<Vec<f32>> = vec![vec![]; activations.len()];
        for batch in batches {
            let Batch { name, feed } = batch?;
            let mut observe = || -> Result<()> {
                for (largest, seen) in largest.iter_mut().zip(run(&feed)?) {
                    let seen = seen.values::<f32>().context("an activation is not f32")?;
                    // A batch without tokens gives -∞.
                    ensure!(seen.iter().all(|&seen| seen < f32::INFINITY), "it makes an activation NaN or infinite");
                    largest.resize(seen.len(), 0.0);
                    largest.iter_mut().zip(seen).for_each(|(largest, &seen)| *largest = largest.max(seen));
                }
                Ok(())
            };
            observe().with_context(|| format!("cannot calibrate on {name}"))?;
        }
        Ok(Self(activations.into_iter().zip(largest).filter(|(_, largest)| !largest.is_empty()).collect()))
    }

    /// What to multiply each activation's channels by, so that they and the weights' rows have equal ranges.
    pub(crate) fn smoothing(&self, graph: &Graph) -> HashMap<Value, Tensor> {
        let readers = graph.nodes().filter_map(|node| float_layer(graph, node)).into_group_map();
        let factors = |(x, channels): (&Value, &Vec<f32>)| {
            let mut rows = vec![0f32; channels.len()];
            for matrix in &readers[x] {
                rows.iter_mut()
                    .zip(weights::rows(matrix))
                    .for_each(|(largest, row)| *largest = largest.max(weights::largest(row)));
            }
            let pairs = floored(&rows)?.into_iter().zip(floored(channels)?);
            let factors = pairs.map(|(row, channel)| row.sqrt() / channel.sqrt()).collect_vec();
            factors.iter().all(|factor| factor.is_normal()).then(|| (*x, Tensor::vector(factors)))
        };
        self.0.iter().filter_map(factors).collect()
    }
}

/// `None` if all ranges are zero.
fn floored(ranges: &[f32]) -> Option<Vec<f32>> {
    let heard = ranges.iter().copied().filter(|&range| range > 0.0).sorted_by(f32::total_cmp).collect_vec();
    let floor = heard.get(heard.len() / 2)? * QUIETEST;
    Some(ranges.iter().map(|range| range.max(floor)).collect())
}

/// The graph with each activation's channel maxima as its outputs. Each is taken right away, so no activation is kept.
fn observing(graph: &Graph, activations: &[Value], engine: &dyn Engine) -> Result<Graph> {
    let wanted = activations.iter().copied().into_group_map_by(|x| x.node);
    let (mut builder, mut maxima) = (Builder::new(engine), HashMap::new());
    builder.copy(graph, |builder, node, operands| {
        let results = builder.add(graph[node].op.clone(), operands)?;
        for x in wanted.get(&node).into_iter().flatten() {
            let sizes = builder.unary(Unary::Abs, results[x.result])?;
            let axes = 0..builder.rank(sizes)? - 1;
            maxima.insert(*x, builder.apply(Op::Reduce { reduction: Reduction::Max, axes }, &[sizes])?);
        }
        Ok(results)
    })?;
    Ok(builder.finish(activations.iter().map(|x| (String::new(), maxima[x])).collect()))
}
