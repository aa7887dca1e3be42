//! Turns rows of scores into the weights of the values, as floats or as codes.

use super::Plane;
use super::tiled::{Rows, Scheme, Tiled};
use crate::group::{MOST_ROWS, Partials};
use crate::softmax::{partial_exponentials, partial_peak};
use crate::{Isa, codes, elementwise::Domain};
use qfuse_scalar::{Bend, Code, Unary};
use qfuse_simd::{Simd, Vector, sweep};
use std::f32::consts::LOG2_E;

pub(super) const LOG2_255: f32 = 7.994_353;

/// When the weights are rounded to their code.
#[derive(Clone, Copy)]
pub(super) enum Rounding<'a> {
    /// As probabilities, under these scales. They are not normalised again.
    AfterNormalising(Code, Plane<'a>),
    /// With the row's largest at this value. The sum that divides them is that of the rounded weights.
    BeforeNormalising(Code, f32),
}

impl Tiled<'_> {
    #[inline(always)]
    pub(super) fn bend(&self, isa: Isa, scores: &mut [f32]) {
        let Some(Bend::Tanh { factor } | Bend::Round { factor, .. }) = self.bend else { return };
        match self.bend {
            Some(Bend::Round { code, .. }) => codes::round(isa, code, scores),
            _ => f32::unary(isa, Unary::Tanh, scores),
        }
        scores.iter_mut().for_each(|score| *score *= factor.0);
    }

    /// Rows of `scores` have an entry for each of `keys`, and padding up to whole registers.
    #[inline(always)]
    pub(super) fn weigh<S: Simd>(
        &self,
        simd: S,
        isa: Isa,
        first: usize,
        keys: &[usize],
        scores: &mut [f32],
        rows: &mut Rows,
    ) {
        let width = keys.len().next_multiple_of(S::LANES);
        for (group, scores) in scores.chunks_mut(MOST_ROWS * width).enumerate() {
            let (start, count) = (group * MOST_ROWS, scores.len() / width);
            let mut partials = Partials::new(simd, f32::NEG_INFINITY);
            for (row, scores) in scores.chunks_exact(width).enumerate() {
                partials[row] = partial_peak(simd, scores);
            }
            let peaks = partials.maxima(count);
            for (row, scores) in scores.chunks_exact_mut(width).enumerate() {
                partials[row] = match self.scheme {
                    Scheme::Int8 => int8_weights(simd, scores, peaks[row], rows.codes(start + row, width)),
                    _ => partial_exponentials(simd, scores, Vector::splat(simd, peaks[row])),
                };
            }
            let totals = partials.sums(count);
            let scales = &mut rows.scales[start..][..MOST_ROWS];
            sweep!(simd, MOST_ROWS, |at| at.store(scales, at.load(&totals).under(1.0)));
            for (row, (scores, &total)) in (start..).zip(scores.chunks_exact_mut(width).zip(&totals)) {
                if let Scheme::Coded(coded) = &self.scheme {
                    rows.scales[row] = coded.rounding.apply(simd, isa, first + row, keys, scores, total);
                }
                if self.zero_undefined_rows && rows.scales[row].is_nan() {
                    scores.fill(0.0);
                    rows.scales[row] = 0.0;
                }
                if let Scheme::Coded(coded) = &self.scheme {
                    rows.narrow(simd, row, &scores[..keys.len()], coded.zeros[3]);
                }
            }
        }
    }
}

impl Rounding<'_> {
    /// Rounds one query's exponentials, whose sum is `total`, and gives the factor that is still to be applied.
    #[inline(always)]
    fn apply<S: Simd>(&self, simd: S, isa: Isa, query: usize, keys: &[usize], weights: &mut [f32], total: f32) -> f32 {
        let scaled = |weights: &mut [f32], factor: f32| weights.iter_mut().for_each(|weight| *weight *= factor);
        match *self {
            Self::BeforeNormalising(code, p_scale) => {
                scaled(weights, p_scale);
                codes::round(isa, code, weights);
                let mut total = Vector::splat(simd, 0f32);
                sweep!(simd, weights.len(), |at| at.load(weights).add_into(&mut total));
                total.sum_across().under(1.0).first()
            }
            Self::AfterNormalising(_, _) if total.is_nan() => total,
            Self::AfterNormalising(code, scales) if scales.column_stride == 0 => {
                scaled(weights, (total * scales.at(query, 0)).recip());
                codes::round(isa, code, weights);
                scales.at(query, 0)
            }
            Self::AfterNormalising(code, scales) => {
                weights.iter_mut().zip(keys).for_each(|(weight, &key)| *weight /= total * scales.at(query, key));
                codes::round(isa, code, weights);
                weights.iter_mut().zip(keys).for_each(|(weight, &key)| *weight *= scales.at(query, key));
                1.0
            }
        }
    }
}

/// Writes `round(255 · exp(score - peak))` and gives partial totals of these codes, with NaN if any score was.
#[inline(always)]
fn int8_weights<S: Simd>(simd: S, scores: &mut [f32], mut peak: f32, codes: &mut [u8]) -> Vector<S> {
    // Up to here the peak can be taken off after the change of base, which saves a step, and still cancel.
    if peak.abs() > 256.0 {
        sweep!(simd, scores.len(), |at| at.store(scores, at.load(scores) - peak));
        peak = 0.0;
    }
    let (offset, [mut total, mut unrounded]) = (LOG2_255 - peak * LOG2_E, [Vector::splat(simd, 0); 2]);
    sweep!(simd, scores.len(), |at| {
        let weights = at.load(scores).coarse_exp2(LOG2_E, offset);
        total = total.dot_bytes(at.store_saturated(codes, weights.to_int(), false), 0x0101_0101);
        weights.add_into(&mut unrounded);
    });
    unrounded.mul_add(0.0, total.to_float())
}
