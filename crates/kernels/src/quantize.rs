//! Rows of floats to 8-bit codes, under scales that come from the rows themselves.
//! Each call takes a [group](crate::group) of rows.

use crate::group::{MOST_ROWS, Partials};
use crate::{Buffer, Isa, Matrix, MatrixMut, Traffic};
use qfuse_scalar::{Affine, Code, DType, ROTATION_BLOCK};
use qfuse_simd::{MAX_LANES, Simd, Span, Streams, Vector, dispatch, sweep};

/// The factor that would make a rotation orthonormal is left to the scale.
pub const ROTATION_GAIN: f32 = ROTATION_BLOCK.isqrt() as f32;

/// The lowest and highest value seen, widened to include zero. One of them is NaN after a NaN.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Extent {
    pub low: f32,
    pub high: f32,
}

impl Extent {
    pub fn of(isa: Isa, row: &[f32]) -> Self {
        dispatch!(isa, |simd| {
            let mut ends = Ends::new(simd);
            sweep!(simd, row.len(), |at| ends.include(at.load(row)));
            ends.extent()
        })
    }

    /// That of whole blocks of a token, as they are rotated into `out`. They grow by [`ROTATION_GAIN`].
    pub fn of_rotated(isa: Isa, part: &[f32], out: &mut [f32]) -> Self {
        dispatch!(isa, |simd| rotate(simd, part, None, out).extent())
    }

    pub fn union(self, other: Self) -> Self {
        // Each side keeps one sign, so comparing bits orders by magnitude and ranks NaN above all.
        let farther = |a: f32, b: f32| f32::from_bits(a.to_bits().max(b.to_bits()));
        Self { low: farther(self.low, other.low), high: farther(self.high, other.high) }
    }

    /// The scale and zero point that [`per_token`] gives a token with this extent.
    pub fn token_coding(self, isa: Isa) -> (f32, f32) {
        dispatch!(isa, |simd| {
            let (scale, zero) =
                Ends::<_, 1> { low: Vector::splat(simd, self.low), high: Vector::splat(simd, self.high) }.coding();
            (scale.first(), zero.first())
        })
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

/// The partial ends of an [`Extent`]. Integer comparisons of the bits keep NaN, which float ones drop.
#[derive(Clone, Copy)]
pub(crate) struct Ends<S: Simd, const N: usize = 1> {
    low: Vector<S, N>,
    high: Vector<S, N>,
}

impl<S: Simd, const N: usize> Ends<S, N> {
    #[inline(always)]
    pub fn new(simd: S) -> Self {
        Self { low: Vector::splat(simd, -0f32), high: Vector::splat(simd, 0f32) }
    }

    /// For a token in each lane.
    #[inline(always)]
    pub fn include_lanes(&mut self, values: Vector<S, N>) {
        (self.low, self.high) = (self.low.uint_max(values), self.high.int_max(values));
    }

    /// The scale and zero point of the unsigned codes that span each lane's ends.
    #[inline(always)]
    pub fn coding(self) -> (Vector<S, N>, Vector<S, N>) {
        let scale = ((self.high - self.low) * (1.0 / 255.0)).at_least(f32::MIN_POSITIVE);
        (scale, (self.low.abs() * scale.under(1.0)).round())
    }
}

impl<S: Simd> Ends<S> {
    #[inline(always)]
    fn extent(self) -> Extent {
        Extent { low: self.low.uint_max_across().first(), high: self.high.int_max_across().first() }
    }

    #[inline(always)]
    fn include<const N: usize>(&mut self, values: Vector<S, N>) {
        values.uint_max_into(&mut self.low);
        values.int_max_into(&mut self.high);
    }
}

/// What is done to a token before it is spread over the unsigned codes.
#[derive(Clone, Copy, Default)]
pub struct Mixing<'a> {
    pub smoothing: Option<&'a [f32]>,
    /// Whether each block of channels is then multiplied by the orthonormal Hadamard matrix, which spreads a loud
    /// channel over its block.
    pub rotates: bool,
}

/// The scale and zero point of each row of a group.
pub struct Codings {
    pub scales: [f32; MOST_ROWS],
    pub zeros: [i32; MOST_ROWS],
}

/// Gives each token the unsigned codes that span its extent.
pub fn per_token(isa: Isa, rows: Matrix<f32>, mixing: Mixing, codes: MatrixMut<u8>, room: &mut Buffer) -> Codings {
    let room = room.take(if mixing.rotates { rows.rows * rows.columns } else { 0 });
    dispatch!(isa, |simd| match mixing {
        Mixing { smoothing, rotates: true } => rotated(simd, rows, smoothing, codes, room),
        Mixing { smoothing: Some(smoothing), .. } => per_token_with(simd, rows, Some(smoothing), codes),
        Mixing { smoothing: None, .. } => per_token_with(simd, rows, None, codes),
    })
}

#[inline(always)]
pub(crate) fn per_token_with<S: Simd>(
    simd: S,
    rows: Matrix<f32>,
    smoothing: Option<&[f32]>,
    codes: MatrixMut<u8>,
) -> Codings {
    let (mut lows, mut highs) = (Partials::new(simd, 0.0), Partials::new(simd, 0.0));
    let smoothing = smoothing.map(|smoothing| &smoothing[..rows.columns]);
    for index in 0..rows.rows {
        let (row, mut ends) = (rows.row(index), Ends::new(simd));
        sweep!(simd, row.len(), |at| ends.include(smoothed(at, row, smoothing)));
        (lows[index], highs[index]) = (ends.low, ends.high);
    }
    spread(simd, rows, smoothing, [&lows, &highs], codes)
}

#[inline(always)]
fn rotated<S: Simd>(
    simd: S,
    rows: Matrix<f32>,
    smoothing: Option<&[f32]>,
    codes: MatrixMut<u8>,
    room: &mut [f32],
) -> Codings {
    let (mut lows, mut highs) = (Partials::new(simd, 0.0), Partials::new(simd, 0.0));
    for index in 0..rows.rows {
        let (row, out) = (rows.row(index), &mut room[index * rows.columns..][..rows.columns]);
        Ends { low: lows[index], high: highs[index] } = match smoothing {
            Some(smoothing) => rotate(simd, row, Some(&smoothing[..row.len()]), out),
            None => rotate(simd, row, None, out),
        };
    }
    let mut codings = spread(simd, Matrix::new(room, rows.rows, rows.columns), None, [&lows, &highs], codes);
    for scale in &mut codings.scales {
        *scale /= ROTATION_GAIN;
    }
    codings
}

#[inline(always)]
fn rotate<S: Simd>(simd: S, row: &[f32], smoothing: Option<&[f32]>, out: &mut [f32]) -> Ends<S> {
    const SIGNS: [[f32; MAX_LANES]; 4] = {
        let (mut signs, mut entry) = ([[1.0; MAX_LANES]; 4], 0);
        while entry < 4 * MAX_LANES {
            let (stage, lane) = (entry / MAX_LANES, entry % MAX_LANES);
            signs[stage][lane] = if lane >> stage & 1 == 0 { 1.0 } else { -1.0 };
            entry += 1;
        }
        signs
    };
    let (registers, mut block) = (ROTATION_BLOCK / S::LANES, [Vector::splat(simd, 0); ROTATION_BLOCK / 4]);
    let mut ends = Ends::new(simd);
    for (index, (row, out)) in
        row.as_chunks::<ROTATION_BLOCK>().0.iter().zip(out.as_chunks_mut::<ROTATION_BLOCK>().0).enumerate()
    {
        let smoothing = smoothing.map(|all| &all[index * ROTATION_BLOCK..][..ROTATION_BLOCK]);
        for (register, values) in block.iter_mut().enumerate().take(registers) {
            *values = smoothed(Span::new(simd, register * S::LANES, S::LANES), row, smoothing);
            for (stage, signs) in SIGNS.iter().enumerate().take(S::LANES.ilog2() as usize) {
                *values = values.mul_add(Vector::load(simd, signs), values.swap_lanes(1 << stage));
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
            ends.include(block[register]);
        }
    }
    ends
}

/// Writes the codes of rows whose ends are known.
#[inline(always)]
fn spread<S: Simd>(
    simd: S,
    rows: Matrix<f32>,
    smoothing: Option<&[f32]>,
    [lows, highs]: [&Partials<S>; 2],
    mut codes: MatrixMut<u8>,
) -> Codings {
    let (lows, highs) = (lows.uint_maxima(rows.rows), highs.int_maxima(rows.rows));
    let (mut codings, [mut inverses, mut zeros]) =
        (Codings { scales: [0.0; _], zeros: [0; _] }, [[0f32; MOST_ROWS]; 2]);
    sweep!(simd, MOST_ROWS, |at| {
        let (scale, zero) = Ends { low: at.load(&lows), high: at.load(&highs) }.coding();
        at.store(&mut codings.scales, scale);
        at.store(&mut codings.zeros, zero.to_int().and(0xff));
        at.store(&mut inverses, scale.under(1.0));
        at.store(&mut zeros, zero);
    });
    for index in 0..rows.rows {
        encode(simd, rows.row(index), smoothing, (inverses[index], zeros[index]), codes.row(index));
    }
    codings
}

#[inline(always)]
fn encode<S: Simd>(simd: S, row: &[f32], smoothing: Option<&[f32]>, (inverse, zero): (f32, f32), codes: &mut [u8]) {
    let codes = &mut codes[..row.len()];
    sweep!(simd, row.len(), |at| at.store_saturated(
        codes,
        smoothed(at, row, smoothing).mul_add(inverse, zero).to_int(),
        false
    ));
}

/// The codes that [`per_token`] gives some channels of a token, from its [`Extent::token_coding`].
pub fn part_of_token(isa: Isa, part: &[f32], (scale, zero): (f32, f32), codes: &mut [u8]) {
    dispatch!(isa, |simd| encode(simd, part, None, (scale.recip(), zero), codes))
}

/// Where [`symmetric`] gets each row's largest magnitude from.
#[derive(Clone, Copy)]
pub enum Peaks<'a> {
    /// From the rows, after multiplying them by this.
    AfterSmoothing(Option<&'a [f32]>),
    /// From whatever wrote the rows.
    Known(&'a [f32]),
}

/// Gives each token `u` signed codes from -127 to 127, as their bits, and the scale `max|u| / 127`.
/// A row of zeros has scale 0 and codes 0.
pub fn symmetric(isa: Isa, rows: Matrix<f32>, peaks: Peaks, out: (MatrixMut<u8>, MatrixMut<f32>), traffic: Traffic) {
    dispatch!(isa, |simd| match peaks {
        Peaks::AfterSmoothing(Some(smoothing)) =>
            symmetric_with(simd, rows, Some(&smoothing[..rows.columns]), None, out, traffic),
        Peaks::AfterSmoothing(None) => symmetric_with(simd, rows, None, None, out, traffic),
        Peaks::Known(peaks) => symmetric_with(simd, rows, None, Some(peaks), out, traffic),
    })
}

#[inline(always)]
fn symmetric_with<S: Simd>(
    simd: S,
    rows: Matrix<f32>,
    smoothing: Option<&[f32]>,
    known: Option<&[f32]>,
    (mut codes, mut scales): (MatrixMut<u8>, MatrixMut<f32>),
    traffic: Traffic,
) {
    let ([seeking, traffic], elements) = (traffic.split(usize::from(known.is_none()), 2), rows.rows * rows.columns);
    let found;
    let peaks = match known {
        Some(peaks) => peaks,
        None => {
            let (mut peaks, mut fetch) = (Partials::new(simd, 0.0), seeking.over(elements));
            for index in 0..rows.rows {
                let (row, mut peak) = (rows.row(index), peaks[index]);
                sweep!(simd, row.len(), |at| {
                    fetch.during(simd, at);
                    smoothed(at, row, smoothing).abs().int_max_into(&mut peak);
                });
                peaks[index] = peak;
            }
            found = peaks.int_maxima(rows.rows);
            &found
        }
    };
    let (mut fetch, streams) = (traffic.over(elements), Streams::new(simd, traffic.streams));
    for (index, peak) in peaks[..rows.rows].iter().enumerate() {
        let (row, codes, scale) = (rows.row(index), &mut codes.row(index)[..rows.columns], peak / 127.0);
        scales.row(index)[0] = scale;
        if (1e-20..1e20).contains(&scale) {
            // The reciprocal in two parts gives every code that the division gives, in a fraction of its time.
            let high = scale.recip();
            let low = high.mul_add(-scale, 1.0) / scale;
            sweep!(simd, row.len(), |at| {
                fetch.during(simd, at);
                let value = smoothed(at, row, smoothing);
                let quotient = if S::FUSES { value.mul_add(high, value * low) } else { value / scale };
                // SAFETY: the codes are written once and never read here.
                unsafe { at.through(&streams) }.store_saturated(codes, quotient.to_int(), true);
            });
        } else {
            for (index, code) in codes.iter_mut().enumerate() {
                let quotient = row[index] * smoothing.map_or(1.0, |smoothing| smoothing[index]) / scale;
                *code = if scale == 0.0 { 0 } else { quotient.round_ties_even().clamp(-127.0, 127.0) as i8 as u8 };
            }
        }
    }
}
