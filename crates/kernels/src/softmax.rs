//! Softmax along a row, in the stages that attention uses apart.

use crate::Isa;
use qfuse_simd::{Simd, Vector, dispatch, sweep};
use std::f32::consts::LOG2_E;

/// Lanes whose largest is the row's. NaN is passed over; it reaches the total through its own exponential.
#[inline(always)]
pub(crate) fn partial_peak<S: Simd>(simd: S, row: &[f32]) -> Vector<S> {
    let mut peak = Vector::splat(simd, f32::NEG_INFINITY);
    sweep!(simd, row.len(), |at| at.load_or(row, f32::NEG_INFINITY).max_into(&mut peak));
    peak
}

/// The largest value, in every lane.
#[inline(always)]
pub(crate) fn peak<S: Simd>(simd: S, row: &[f32]) -> Vector<S> {
    partial_peak(simd, row).max_across()
}

/// Replaces each value by `exp(value - peak)` and gives lanes that add up to their total.
#[inline(always)]
pub(crate) fn partial_exponentials<S: Simd>(simd: S, row: &mut [f32], peak: Vector<S>) -> Vector<S> {
    let mut total = Vector::splat(simd, 0f32);
    sweep!(simd, row.len(), |at| {
        // Subtracting first keeps masks as low as `f32::MIN` finite.
        let weight = ((at.load_or(row, f32::NEG_INFINITY) - at.repeat(peak)) * LOG2_E).exp2();
        at.store(row, weight);
        weight.add_into(&mut total);
    });
    total
}

/// The same with the total in every lane.
#[inline(always)]
pub(crate) fn exponentiate<S: Simd>(simd: S, row: &mut [f32], peak: Vector<S>) -> Vector<S> {
    partial_exponentials(simd, row, peak).sum_across()
}

#[inline(always)]
pub(crate) fn softmax_with<S: Simd>(simd: S, row: &mut [f32]) {
    let inverse = exponentiate(simd, row, peak(simd, row)).under(1.0);
    sweep!(simd, row.len(), |at| at.store(row, at.load(row) * at.repeat(inverse)));
}

pub fn softmax(isa: Isa, row: &mut [f32]) {
    dispatch!(isa, |simd| softmax_with(simd, row))
}
