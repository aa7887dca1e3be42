//! 4-bit weights, and 8-bit ones that a sample can improve.
//!
//! Rows are rounded one after another, and each first takes on the errors of those before it, in the
//! proportions that cancel them best on the calibration sample (the method of GPTQ).

use crate::plan::Coding;
use crate::weights::{column_scales, evaluate, larger, mixed, nearest, rows};
use anyhow::Result;
use qfuse_ir::{DType, Engine, NIBBLE_GROUP, Op, Tensor};
use rayon::prelude::*;

/// Errors are passed on only within runs of this many rows, which bounds the time and what a small sample must estimate.
const RUN: usize = 768;
const BAND: usize = 64;
/// How much of the mean energy is added to each channel's, against trusting the sample too far, when the sample
/// has as many rows as the run.
const DAMPING: f32 = 2.0;
const LARGEST_MULTIPLIER: f32 = 16.0;
/// A group's largest magnitude maps to this code. Clipping it a little makes the steps finer for all the others.
const TOP: f32 = 7.6;

/// For a Gram matrix `U·D·Uᵀ` with `U` unit upper triangular: row `k` holds `U[j][k]` for each `j` before `k`.
fn feedback(mut gram: Vec<f32>, size: usize, samples: usize) -> Vec<f32> {
    let extra = DAMPING * (size as f32 / samples as f32) * gram.iter().step_by(size + 1).sum::<f32>() / size as f32
        + f32::MIN_POSITIVE;
    gram.iter_mut().step_by(size + 1).for_each(|energy| *energy += extra);
    for last in (0..size).rev() {
        let (above, row) = gram.split_at_mut(last * size);
        let pivot = row[last].max(extra / 2.0);
        for (index, other) in above.chunks_exact_mut(size).enumerate() {
            let share = row[index] / pivot;
            other[..=index].iter_mut().zip(&*row).for_each(|(other, own)| *other -= share * own);
        }
        row[..last].iter_mut().for_each(|share| *share /= pivot);
    }
    gram
}

/// The codes and multipliers of one band of columns of one run of rows, which are in units of the columns' scales.
fn round(weights: &[[f32; BAND]], feedback: Option<&[f32]>, dtype: DType) -> (Vec<[i8; BAND]>, Vec<[u8; BAND]>) {
    let (mut codes, mut multipliers, mut errors) = (vec![], vec![], Vec::<[f32; BAND]>::new());
    let (lowest, highest) = if dtype == DType::I4 { (-8.0, 7.0) } else { (-127.0, 127.0) };
    let carried = |mut row: [f32; BAND], index: usize, errors: &[[f32; BAND]], from: usize| {
        for (share, error) in
            feedback.map_or(&[][..], |all| &all[index * weights.len() + from..]).iter().zip(&errors[from..])
        {
            (0..BAND).for_each(|column| row[column] += share * error[column]);
        }
        row
    };
    for start in (0..weights.len()).step_by(NIBBLE_GROUP) {
        let group: Vec<_> = (start..weights.len().min(start + NIBBLE_GROUP))
            .map(|index| carried(weights[index], index, &errors, 0))
            .collect();
        let code = |value: f32, step: f32| nearest((value / step).clamp(lowest, highest));
        let best_step = |column: usize| {
            let values = || group.iter().map(|row| row[column]);
            let loss =
                |step: f32| values().map(|value| (value - step * f32::from(code(value, step))).powi(2)).sum::<f32>();
            let near = (values().fold(0.0, larger) / TOP).round();
            let candidates = [-1.0, 0.0, 1.0]
                .map(|offset| (near + offset).clamp(1.0, LARGEST_MULTIPLIER))
                .map(|step| (loss(step), step));
            candidates.into_iter().min_by(|a, b| a.0.total_cmp(&b.0)).map_or(1.0, |(_, step)| step)
        };
        let steps: [f32; BAND] = if dtype == DType::I4 { std::array::from_fn(best_step) } else { [1.0; BAND] };
        for (index, row) in (start..).zip(group) {
            let target = carried(row, index, &errors, start);
            let rounded: [i8; BAND] = std::array::from_fn(|column| code(target[column], steps[column]));
            errors.push(std::array::from_fn(|column| {
                weights[index][column] - steps[column] * f32::from(rounded[column])
            }));
            codes.push(rounded);
        }
        multipliers.push(steps.map(|step| step as u8));
    }
    (codes, multipliers)
}

/// The codes, the scale of each column, and in 4 bits the multiplier of each group.
/// `sample` has rows of the uncoded activation.
pub(crate) fn quantize(
    weights: &Tensor,
    dtype: DType,
    sample: Option<&Tensor>,
    coding: &Coding,
    engine: &dyn Engine,
) -> Result<Vec<Tensor>> {
    let (depth, columns) = (weights.shape()[0], weights.shape()[1]);
    let scales = column_scales(weights, if dtype == DType::I4 { TOP * LARGEST_MULTIPLIER } else { 127.0 })?;
    let transposed = |matrix: &Tensor| evaluate(engine, Op::Transpose(vec![1, 0]), &[matrix]);
    let channels = sample.map(transposed).transpose()?.map(|channels| mixed(&channels, coding, |factor| factor));
    let (mut codes, mut multipliers, samples) = (vec![], vec![], sample.map_or(0, |sample| sample.shape()[0]));
    for run in (0..depth).step_by(RUN).map(|start| start..depth.min(start + RUN)) {
        let gram = |all: &Tensor| {
            evaluate(engine, Op::Matmul, &[&all.rows(run.clone()), &transposed(&all.rows(run.clone()))?])
        };
        let feedback =
            channels.as_ref().map(gram).transpose()?.map(|gram| feedback(gram.view().converted(), run.len(), samples));
        let band = |first: usize| {
            let scaled = |row: &[f32]| {
                std::array::from_fn(|at| row.get(first + at).map_or(0.0, |value| value / scales[first + at]))
            };
            round(
                &rows(weights).skip(run.start).take(run.len()).map(scaled).collect::<Vec<_>>(),
                feedback.as_deref(),
                dtype,
            )
        };
        let bands: Vec<_> = (0..columns).into_par_iter().step_by(BAND).map(band).collect();
        for row in 0..run.len() {
            codes.extend(bands.iter().flat_map(|(codes, _)| codes[row]).take(columns).map(|code| code as u8));
        }
        for group in 0..run.len() / NIBBLE_GROUP {
            multipliers.extend(bands.iter().flat_map(|(_, multipliers)| multipliers[group]).take(columns));
        }
    }
    let mut tensors = vec![Tensor::from_bytes(dtype, weights.shape(), codes)?, Tensor::vector(scales)];
    tensors.extend((dtype == DType::I4).then(|| Tensor::new(&[depth / NIBBLE_GROUP, columns], multipliers)));
    Ok(tensors)
}
