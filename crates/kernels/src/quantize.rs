//! Rows of floats to 8-bit codes and back.

use crate::Isa;
use qfuse_scalar::Affine;
use qfuse_simd::{Simd, Span, Vector, dispatch, sweep};

/// The lowest and highest value seen, widened to include zero. One of them is NaN after a NaN.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Extent {
    pub low: f32,
    pub high: f32,
}

impl Extent {
    pub fn of(isa: Isa, row: &[f32]) -> Self {
        dispatch!(isa, |simd| {
            let (low, high) = extent(simd, row, None);
            Self { low: low.first(), high: high.first() }
        })
    }

    pub fn union(self, other: Self) -> Self {
        // Each side keeps one sign, so comparing bits orders by magnitude and ranks NaN above all.
        let farther = |a: f32, b: f32| f32::from_bits(a.to_bits().max(b.to_bits()));
        Self { low: farther(self.low, other.low), high: farther(self.high, other.high) }
    }

    /// The coding that ONNX's `DynamicQuantizeLinear` picks.
    pub fn coding(self) -> Affine {
        let scale = if self.high == self.low { 1.0 } else { (self.high - self.low) / 255.0 };
        let zero = (-self.low / scale).clamp(0.0, 255.0).round_ties_even() as i32;
        Affine { scale: scale.into(), zero, signed: false }
    }
}

#[inline(always)]
fn smoothed<S: Simd, const N: usize>(at: Span<S, N>, row: &[f32], smoothing: Option<&[f32]>) -> Vector<S, N> {
    match smoothing {
        Some(smoothing) => at.load(row) * at.load(smoothing),
        None => at.load(row),
    }
}

/// The two ends of an [`Extent`], in every lane. Integer comparisons of the bits keep NaN, which float ones drop.
#[inline(always)]
fn extent<S: Simd>(simd: S, row: &[f32], smoothing: Option<&[f32]>) -> (Vector<S>, Vector<S>) {
    let (mut low, mut high) = (Vector::splat(simd, -0f32), Vector::splat(simd, 0f32));
    sweep!(simd, row.len(), |at| {
        let values = smoothed(at, row, smoothing);
        values.uint_max_into(&mut low);
        values.int_max_into(&mut high);
    });
    (low.uint_max_across(), high.int_max_across())
}

/// Multiplies a token by `smoothing` and spreads it over the unsigned codes. Gives its scale and zero point.
pub fn per_token(isa: Isa, row: &[f32], smoothing: Option<&[f32]>, codes: &mut [u8]) -> (f32, u8) {
    dispatch!(isa, |simd| {
        let (scale, zero) = match smoothing {
            Some(smoothing) => per_token_with(simd, row, Some(smoothing), codes),
            None => per_token_with(simd, row, None, codes),
        };
        (scale, zero as u8)
    })
}

#[inline(always)]
pub(crate) fn per_token_with<S: Simd>(simd: S, row: &[f32], smoothing: Option<&[f32]>, codes: &mut [u8]) -> (f32, i32) {
    let (low, high) = extent(simd, row, smoothing);
    let scale = ((high - low) * (1.0 / 255.0)).at_least(f32::MIN_POSITIVE);
    let inverse = scale.under(1.0);
    let zero = (low.abs() * inverse).round();
    sweep!(simd, row.len(), |at| {
        let code = smoothed(at, row, smoothing).mul_add(at.repeat(inverse), at.repeat(zero));
        at.store_bytes(codes, code.min(255.0).to_int().int_max(0));
    });
    (scale.first(), zero.to_int().first::<i32>() & 0xff)
}

/// The `i32` codes of ONNX's `QuantizeLinear`: a true division, rounded before the zero point is added.
#[inline(always)]
pub(crate) fn encode<S: Simd, const N: usize>(values: Vector<S, N>, coding: Affine) -> Vector<S, N> {
    let (low, high) = coding.limits();
    let clamped = (values / coding.scale.0).max((low - coding.zero) as f32).min((high - coding.zero) as f32);
    clamped.to_int().int_add(coding.zero)
}

/// Encodes a row with a given coding. Signed codes are stored as their bits.
pub fn with_coding(isa: Isa, row: &[f32], coding: Affine, codes: &mut [u8]) {
    dispatch!(isa, |simd| with_coding_with(simd, row, coding, codes))
}

#[inline(always)]
pub(crate) fn with_coding_with<S: Simd>(simd: S, row: &[f32], coding: Affine, codes: &mut [u8]) {
    sweep!(simd, row.len(), |at| at.store_bytes(codes, encode(at.load(row), coding)));
}

pub fn decode(isa: Isa, codes: &[u8], coding: Affine, row: &mut [f32]) {
    let (flip, Affine { scale, zero, .. }) = (if coding.signed { 0x80 } else { 0 }, coding.with_sign(false));
    dispatch!(isa, |_simd| {
        for (value, &code) in row.iter_mut().zip(codes) {
            *value = (i32::from(code ^ flip) - zero) as f32 * scale.0;
        }
    })
}
