//! Turns rows of scores into the weights of the values, as floats or as codes.

use super::Plane;
use super::tiled::{Rows, Scheme, Tiled};
use crate::softmax::{exponentiate, peak};
use crate::{Isa, codes, elementwise::Domain};
use qfuse_scalar::{Bend, Code, Unary};
use qfuse_simd::{Simd, Vector, sweep};
use std::f32::consts::LOG2_E;

const LOG2_255: f32 = 7.994_353;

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
        // All the peaks come first, so that their long chains of shuffles overlap.
        for (row, scores) in scores.chunks_exact(width).enumerate() {
            rows.scales[row] = peak(simd, scores).first();
        }
        for (row, scores) in scores.chunks_exact_mut(width).enumerate() {
            let peak = Vector::splat(simd, rows.scales[row]);
            let scale = match &self.scheme {
                Scheme::Float => exponentiate(simd, scores, peak).under(1.0).first::<f32>(),
                Scheme::Int8 => int8_weights(simd, scores, peak, rows.codes(row, width)).under(1.0).first(),
                Scheme::Coded(coded) => {
                    let total = exponentiate(simd, scores, peak).first::<f32>();
                    coded.rounding.apply(simd, isa, first + row, keys, scores, total)
                }
            };
            rows.scales[row] = scale;
            if self.zero_undefined_rows && scale.is_nan() {
                scores.fill(0.0);
                rows.scales[row] = 0.0;
            }
            if let Scheme::Coded(coded) = &self.scheme {
                rows.narrow(simd, row, &scores[..keys.len()], coded.zeros[3]);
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

/// Writes `round(255 · exp(score - peak))` and gives the total of these codes, or NaN if any score was.
#[inline(always)]
fn int8_weights<S: Simd>(simd: S, scores: &[f32], peak: Vector<S>, codes: &mut [u8]) -> Vector<S> {
    // Adding this rounds a small float and leaves the integer in its low bits.
    const ROUNDER: f32 = (1 << 23) as f32;
    let mut total = Vector::splat(simd, 0f32);
    sweep!(simd, scores.len(), |at| {
        let shifted = (at.load(scores) - at.repeat(peak)).mul_add(LOG2_E, LOG2_255).coarse_exp2() + ROUNDER;
        at.store_bytes(codes, shifted);
        (shifted - ROUNDER).add_into(&mut total);
    });
    total.sum_across()
}
