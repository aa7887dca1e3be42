//! Turns rows of scores into the weights of the values, as floats or as codes.

use super::{Head, Products, RowCodings};
use crate::softmax::{exponentiate, peak, softmax_with};
use crate::{gemm::centred_sum, quantize};
use qfuse_simd::{Simd, Vector, sweep};
use std::f32::consts::LOG2_E;

const LOG2_255: f32 = 7.994_353;

impl Head<'_> {
    /// Rows of `scores` are `width` long, of which the first `keys` are real.
    #[allow(clippy::too_many_arguments)]
    #[inline(always)]
    pub(super) fn weigh<S: Simd>(
        &self,
        simd: S,
        scores: &mut [f32],
        width: usize,
        keys: usize,
        codes: &mut [u8],
        code_stride: usize,
        rows: &mut RowCodings,
    ) {
        // All the peaks come first, so that their long chains of shuffles overlap.
        for (row, scores) in scores.chunks_exact(width).enumerate() {
            rows.scales[row] = peak(simd, scores).first();
        }
        for (row, scores) in scores.chunks_exact_mut(width).enumerate() {
            let (peak, codes) = (Vector::splat(simd, rows.scales[row]), &mut codes[row * code_stride..][..width]);
            let scale = match self.products {
                Products::Float => exponentiate(simd, scores, peak).under(1.0).first::<f32>(),
                Products::Int8 => round_before_normalising(simd, scores, peak, codes).under(1.0).first(),
                Products::Static { probability, .. } => {
                    let coding = probability.with_sign(false);
                    softmax_with(simd, scores, peak);
                    quantize::with_coding_with(simd, scores, coding, codes);
                    (rows.zeros[row], rows.sums[row]) = (coding.zero, centred_sum(&codes[..keys], coding.zero));
                    if scores[0].is_nan() { f32::NAN } else { coding.scale.0 }
                }
            };
            rows.scales[row] = scale;
            if self.zero_undefined_rows && scale.is_nan() {
                scores.fill(0.0);
                rows.scales[row] = 0.0;
            }
        }
    }
}

/// Writes `round(255 · exp(score - peak))` and gives the total of these codes, or NaN if any score was.
#[inline(always)]
fn round_before_normalising<S: Simd>(simd: S, scores: &[f32], peak: Vector<S>, codes: &mut [u8]) -> Vector<S> {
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
