//! Chooses how to code each activation, by running its layers on a sample of it under every candidate.

use crate::compare::Noise;
use crate::plan::{Coding, Plan, Precision};
use crate::units::Layer;
use crate::weights::{evaluate, larger, largest, rows};
use anyhow::{Result, ensure};
use itertools::Itertools;
use qfuse_ir::fused::{Form, Linear};
use qfuse_ir::{Builder, Engine, Graph, Op, Port, Tensor, Type};

/// How much of a channel's range SmoothQuant may move into the weights.
const STRENGTHS: [f32; 3] = [0.3, 0.5, 0.7];
/// No channel counts as quieter than this share of the median one. A channel that calibration found silent
/// may not be so in use, and must not then drown the others.
const QUIETEST: f32 = 0.25;
const TRIED_COLUMNS: usize = 96;
const TRIED_ROWS: usize = 256;
/// Rotation takes a little time, and must cut the noise to this share to be used.
const WORTH_ROTATING: f64 = 0.75;

/// What calibration has seen of one activation.
#[derive(Default)]
pub(crate) struct Seen {
    largest: Vec<f32>,
    /// Real tokens, or for a convolution one image.
    sample: Vec<f32>,
    shape: Vec<usize>,
}

impl Seen {
    /// Keeps up to `room` rows in all, and at most a quarter of that from one batch.
    pub fn observe(&mut self, x: &Tensor, real_rows: &[usize], is_image: bool, room: usize) -> Result<()> {
        let (width, all) = (x.shape()[x.shape().len() - 1], x.values::<f32>().unwrap_or_default());
        let row = |&index: &usize| &all[index * width..][..width];
        self.largest.resize(width, 0.0);
        real_rows.iter().map(row).for_each(|row| {
            self.largest.iter_mut().zip(row).for_each(|(largest, &value)| *largest = larger(*largest, value))
        });
        ensure!(largest(&self.largest).is_finite(), "it makes an activation NaN or infinite");
        if !is_image {
            let left = room - self.sample.len() / width;
            self.sample
                .extend(real_rows.iter().step_by(real_rows.len().div_ceil(room / 4).max(1)).take(left).flat_map(row));
            self.shape = vec![self.sample.len() / width, width];
        } else if self.sample.is_empty() && x.count() > 0 {
            (self.sample, self.shape) = (x.rows(0..1).view().converted(), x.rows(0..1).shape().to_vec());
        }
        Ok(())
    }

    pub fn into_parts(self) -> Option<(Vec<f32>, Tensor)> {
        (!self.sample.is_empty()).then(|| (self.largest, Tensor::new(&self.shape, self.sample)))
    }
}

/// `None` if all ranges are zero.
fn floored(ranges: &[f32]) -> Option<Vec<f32>> {
    let heard = ranges.iter().copied().filter(|&range| range > 0.0).sorted_by(f32::total_cmp).collect_vec();
    let median = heard.get(heard.len() / 2)?;
    Some(ranges.iter().map(|range| (range / median).max(QUIETEST)).collect())
}

fn smoothings(layers: &[Layer], channels: &[f32]) -> Vec<Tensor> {
    let mut weights = vec![0f32; channels.len()];
    for layer in layers {
        weights.iter_mut().zip(rows(layer.weights)).for_each(|(range, row)| *range = range.max(largest(row)));
    }
    let Some((weights, channels)) = floored(&weights).zip(floored(channels)) else { return vec![] };
    let factors = |strength: f32| {
        weights
            .iter()
            .zip(&channels)
            .map(|(row, channel)| row.powf(1.0 - strength) / channel.powf(strength))
            .collect_vec()
    };
    STRENGTHS
        .map(factors)
        .into_iter()
        .filter(|factors| factors.iter().all(|factor| factor.is_normal()))
        .map(Tensor::vector)
        .collect()
}

/// The noise over the signal of some of a layer's columns under each coding.
fn trials(
    layer: Layer,
    sample: &Tensor,
    codings: &[Coding],
    precision: Precision,
    engine: &dyn Engine,
) -> Result<Vec<f64>> {
    let columns = layer.weights.shape()[1];
    let step = if matches!(layer.form, Form::Convolution(how) if how.groups > 1) {
        1
    } else {
        columns.div_ceil(TRIED_COLUMNS)
    };
    let weights = evaluate(
        engine,
        Op::Gather(1),
        &[layer.weights, &Tensor::vector((0..columns as i64).step_by(step).collect())],
    )?;
    let (mut builder, how, nothing) =
        (Builder::new(engine), Linear { form: layer.form, ..Linear::default() }, Graph::default());
    let x = builder.apply(Op::Input(Port { name: String::new(), ty: Type::of(sample) }), &[])?;
    let operands = [vec![Some(x), Some(builder.tensor(weights.clone())?)], vec![None; 6]].concat();
    let (plan, mut outputs) =
        (Plan::new(&nothing, precision, false, engine), vec![builder.add(Op::Linear(how.clone()), &operands)?[0]]);
    for coding in codings {
        outputs.push(
            plan.layer(
                &mut builder,
                Layer { weights: &weights, ..layer },
                how.clone(),
                operands.clone(),
                coding.clone(),
                precision,
            )?[0],
        );
    }
    let graph = builder.finish(outputs.into_iter().map(|value| (String::new(), value)).collect());
    let results = engine.prepare(&graph)?(&[(String::new(), sample.clone())])?.iter().map(Tensor::to_f64).collect_vec();
    Ok(results[1..].iter().map(|got| Noise::of(got, &results[0]).ratio()).collect())
}

/// The best coding without rotation, and the best of all, for the layers that read one activation.
pub(crate) fn choose(
    layers: &[Layer],
    channels: &[f32],
    sample: &Tensor,
    precision: Precision,
    engine: &dyn Engine,
) -> Result<[Coding; 2]> {
    let are_matrices = layers.iter().all(|layer| layer.form == Form::Matrix);
    let smoothings = [None]
        .into_iter()
        .chain(if are_matrices { smoothings(layers, channels) } else { vec![] }.into_iter().map(Some));
    let rotations = [false, true]
        .into_iter()
        .filter(|&rotates| !rotates || layers.iter().all(|&layer| Coding::blind(layer).rotates));
    let codings =
        smoothings.cartesian_product(rotations).map(|(smoothing, rotates)| Coding { smoothing, rotates }).collect_vec();
    let (sample, mut noises) = (sample.rows(0..sample.shape()[0].min(TRIED_ROWS)), vec![0.0; codings.len()]);
    for &layer in layers {
        noises
            .iter_mut()
            .zip(trials(layer, &sample, &codings, precision, engine)?)
            .for_each(|(total, noise)| *total += noise);
    }
    let best = |may_rotate: bool| {
        let allowed = codings.iter().zip(&noises).filter(|(coding, _)| may_rotate || !coding.rotates);
        let weighed =
            allowed.map(|(coding, noise)| (if coding.rotates { noise / WORTH_ROTATING } else { *noise }, coding));
        weighed.min_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, coding)| coding.clone()).unwrap_or_default()
    };
    Ok([best(false), best(true)])
}
