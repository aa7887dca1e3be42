//! Rows of floats to 8-bit codes, under scales that come from the rows themselves.

use crate::{Ahead, Isa};
use qfuse_scalar::{Affine, Code, DType, ROTATION_BLOCK};
use qfuse_simd::{MAX_LANES, Simd, Span, Vector, dispatch, sweep};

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
        Affine { scale, code: Code { dtype: DType::U8, zero } }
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

/// [`per_token`] after mixing each block of channels by the orthonormal Hadamard matrix, which spreads a loud channel
/// over its block. `room` is as long as the row.
pub fn rotated(isa: Isa, row: &[f32], smoothing: Option<&[f32]>, codes: &mut [u8], room: &mut [f32]) -> (f32, u8) {
    dispatch!(isa, |simd| {
        match smoothing {
            Some(smoothing) => rotate(simd, row, Some(smoothing), room),
            None => rotate(simd, row, None, room),
        }
        let (scale, zero) = per_token_with(simd, room, None, codes);
        (scale / (ROTATION_BLOCK as f32).sqrt(), zero as u8)
    })
}

/// Without the factor that makes it orthonormal.
#[inline(always)]
fn rotate<S: Simd>(simd: S, row: &[f32], smoothing: Option<&[f32]>, out: &mut [f32]) {
    let signs = [1, 2, 4, 8]
        .map(|distance| std::array::from_fn::<f32, MAX_LANES, _>(|lane| if lane & distance == 0 { 1.0 } else { -1.0 }));
    let (registers, mut block) = (ROTATION_BLOCK / S::LANES, [Vector::splat(simd, 0); ROTATION_BLOCK / 4]);
    for (index, out) in out.chunks_exact_mut(ROTATION_BLOCK).enumerate() {
        let (row, smoothing) = (
            &row[index * ROTATION_BLOCK..][..ROTATION_BLOCK],
            smoothing.map(|all| &all[index * ROTATION_BLOCK..][..ROTATION_BLOCK]),
        );
        for (register, values) in block.iter_mut().enumerate().take(registers) {
            *values = smoothed(Span::new(simd, register * S::LANES, S::LANES), row, smoothing);
            for stage in (0..4).filter(|stage| 1 << stage < S::LANES) {
                *values = values.mul_add(Vector::load(simd, &signs[stage]), values.swap_lanes(1 << stage));
            }
        }
        for distance in [1, 2, 4, 8] {
            for low in 0..registers {
                if distance < registers && low & distance == 0 {
                    (block[low], block[low + distance]) =
                        (block[low] + block[low + distance], block[low] - block[low + distance]);
                }
            }
        }
        for register in 0..registers {
            block[register].store(&mut out[register * S::LANES..]);
        }
    }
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

/// Multiplies a token by `smoothing` and gives it signed codes from -127 to 127, as their bits, and the scale
/// `max|u| / 127`. A row of zeros has scale 0 and codes 0.
pub fn symmetric(isa: Isa, row: &[f32], smoothing: Option<&[f32]>, codes: &mut [u8], ahead: Ahead) -> f32 {
    dispatch!(isa, |simd| match smoothing {
        Some(smoothing) => symmetric_with(simd, row, Some(smoothing), codes, ahead),
        None => symmetric_with(simd, row, None, codes, ahead),
    })
}

#[inline(always)]
fn symmetric_with<S: Simd>(simd: S, row: &[f32], smoothing: Option<&[f32]>, codes: &mut [u8], ahead: Ahead) -> f32 {
    let mut largest = Vector::splat(simd, 0f32);
    sweep!(simd, row.len(), |at| {
        at.prefetch(codes.as_ptr_range().end, 1);
        smoothed(at, row, smoothing).abs().int_max_into(&mut largest);
    });
    let scale = largest.int_max_across().first::<f32>() / 127.0;
    if (1e-30..1e30).contains(&scale) {
        // One correction makes the product with the reciprocal round as the division does, at a fraction of its time.
        let inverse = scale.recip();
        sweep!(simd, row.len(), |at| {
            ahead.fetch(at);
            let value = smoothed(at, row, smoothing);
            let guess = value * inverse;
            let quotient = if S::FUSES { guess.mul_add(-scale, value).mul_add(inverse, guess) } else { value / scale };
            at.store_bytes(codes, quotient.to_int());
        });
    } else {
        for (index, code) in codes.iter_mut().enumerate() {
            let quotient = row[index] * smoothing.map_or(1.0, |smoothing| smoothing[index]) / scale;
            *code = if scale == 0.0 { 0 } else { quotient.round_ties_even().clamp(-127.0, 127.0) as i8 as u8 };
        }
    }
    scale
}
