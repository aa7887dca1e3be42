//! SmoothQuant: moves the range of loud activation channels into the weights that read them.

use crate::observe::{Batch, channel_maxima};
use crate::{float_layer, is_convolution, weights};
use anyhow::Result;
use itertools::Itertools;
use qfuse_ir::{Engine, Graph, NodeId, Tensor, Value};
use std::collections::HashMap;

/// No channel counts as quieter than this share of the median one. A channel that calibration found silent
/// may not be so in use, and must not then drown the others.
const QUIETEST: f32 = 0.25;

/// The largest magnitude of each channel of each activation that will be quantized.
pub struct Statistics(HashMap<Value, Vec<f32>>);

impl Statistics {
    /// Runs the float graph on one batch at a time.
    pub fn collect(graph: &Graph, batches: impl Iterator<Item = Result<Batch>>, engine: &dyn Engine) -> Result<Self> {
        let mut activations = vec![];
        let maxima = channel_maxima(graph, batches, engine, |_, node, operands| {
            let x = smoothed_layer(graph, node)
                .map(|(x, _)| x)
                .filter(|x| graph[*x].shape.is_some() && !activations.contains(x));
            activations.extend(x);
            Ok(x.and(operands.first().copied().flatten()).into_iter().collect())
        })?;
        Ok(Self(activations.into_iter().zip(maxima).filter(|(_, largest)| !largest.is_empty()).collect()))
    }

    /// What to multiply each activation's channels by, so that they and the weights' rows have equal ranges.
    pub(crate) fn smoothing(&self, graph: &Graph) -> HashMap<Value, Tensor> {
        let readers = graph.nodes().filter_map(|node| smoothed_layer(graph, node)).into_group_map();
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

fn smoothed_layer(graph: &Graph, node: NodeId) -> Option<(Value, &Tensor)> {
    float_layer(graph, node).filter(|_| !is_convolution(&graph[node].op))
}

/// `None` if all ranges are zero.
fn floored(ranges: &[f32]) -> Option<Vec<f32>> {
    let heard = ranges.iter().copied().filter(|&range| range > 0.0).sorted_by(f32::total_cmp).collect_vec();
    let floor = heard.get(heard.len() / 2)? * QUIETEST;
    Some(ranges.iter().map(|range| range.max(floor)).collect())
}
