//! Packs the visible keys and values as right operands, quantizing them on the way.

use super::tiled::{Scheme, Tiled};
use crate::gemm::{Cell, Layout, Packed};
use crate::{Buffer, Matrix};
use qfuse_simd::{MAX_LANES, Simd, Span, Vector, outline, sweep};

/// Adding this rounds a small float and leaves the integer in its low bits.
const ROUNDER: f32 = (3 << 22) as f32;

#[derive(Default)]
pub(super) struct Scratch {
    keys: Side,
    values: Side,
    mean: Buffer,
    /// One strip of floats on its way to codes.
    strip: Buffer,
}

#[derive(Default)]
struct Side {
    cells: Buffer,
    scales: Buffer,
    zeros: Buffer,
}

/// Packed keys or values with the coding of their columns.
pub(super) struct Right<'a> {
    pub packed: Packed<'a>,
    pub scales: Option<&'a [f32]>,
    pub zeros: Option<&'a [i32]>,
}

pub(super) struct Operands<'a> {
    pub keys: Right<'a>,
    pub values: Right<'a>,
}

impl Tiled<'_> {
    #[inline(always)]
    pub(super) fn pack<'a, S: Simd>(&self, simd: S, visible: &[usize], scratch: &'a mut Scratch) -> Operands<'a> {
        let (depth, count) = (self.queries.columns, visible.len());
        let (keys, cell) = (self.keys, self.cell(simd));
        let coded = if let Scheme::Coded(coded) = &self.scheme { Some(coded) } else { None };
        // Moving every key by one vector leaves the softmax as it is, and the codes cover less.
        let mean = scratch.mean.take::<f32>(depth);
        mean.fill(0.0);
        if matches!(self.scheme, Scheme::Int8) && self.bend.is_none() {
            mean_row(simd, keys, visible, mean);
        }

        let layout = Layout { lanes: S::LANES, cell, depth, columns: count.next_multiple_of(S::LANES) };
        let mut packer = Packer::new(layout, coded.map(|coded| coded.zeros[1]), &mut scratch.keys);
        if let Some(coded) = coded {
            packer.scales.fill(0.0);
            packer.scales.iter_mut().zip(visible).for_each(|(scale, &key)| *scale = coded.key_scales.at(key));
        }
        let strip = scratch.strip.take::<f32>(depth.max(count).next_multiple_of(MAX_LANES) * S::LANES);
        for (index, chosen) in visible.chunks(S::LANES).enumerate() {
            let peaks = outline!(simd, transpose_keys(simd, keys, chosen, mean, strip));
            packer.add_strip(simd, index, strip, peaks);
        }
        let keys = packer.finish();

        let layout = Layout { lanes: S::LANES, cell, depth: count, columns: self.values.columns };
        let mut packer = Packer::new(layout, coded.map(|coded| coded.zeros[2]), &mut scratch.values);
        if let Some(coded) = coded {
            packer.scales.iter_mut().enumerate().for_each(|(channel, scale)| *scale = coded.channel_scales.at(channel));
        }
        for index in 0..layout.columns.div_ceil(S::LANES) {
            let peaks = outline!(simd, gather_values(simd, self.values, visible, index * S::LANES, strip));
            packer.add_strip(simd, index, strip, peaks);
        }
        Operands { keys, values: packer.finish() }
    }
}

#[inline(always)]
fn mean_row<S: Simd>(simd: S, matrix: Matrix<f32>, rows: &[usize], mean: &mut [f32]) {
    sweep!(simd, mean.len(), |at| {
        let mut total = at.load(mean);
        for &row in rows {
            total = total + at.load(matrix.row(row));
        }
        at.store(mean, total / rows.len() as f32);
    });
}

/// Writes up to one register's worth of keys, less their mean, as a register for each channel.
/// Gives each key's largest magnitude.
#[inline(always)]
fn transpose_keys<S: Simd>(simd: S, keys: Matrix<f32>, chosen: &[usize], mean: &[f32], strip: &mut [f32]) -> Vector<S> {
    // The mean stands in for missing keys, which makes them zero.
    let mut rows = [mean; MAX_LANES];
    rows.iter_mut().zip(chosen).for_each(|(row, &key)| *row = keys.row(key));
    let mut peaks = Vector::splat(simd, 0f32);
    for (channel, steps) in (0..mean.len()).step_by(S::LANES).zip(strip.chunks_exact_mut(S::LANES * S::LANES)) {
        let mut square = [Vector::splat(simd, 0); MAX_LANES];
        with_span!(simd, channel, mean.len(), |at| {
            for lane in 0..S::LANES {
                square[lane] = at.load(rows[lane]) - at.load(mean);
            }
        });
        Vector::transpose(&mut square);
        for lane in 0..S::LANES {
            square[lane].store(&mut steps[lane * S::LANES..]);
            square[lane].abs().int_max_into(&mut peaks);
        }
    }
    peaks
}

/// Writes a register of channels, from `first` on, for each visible key. Gives each channel's largest magnitude.
#[inline(always)]
fn gather_values<S: Simd>(
    simd: S,
    values: Matrix<f32>,
    visible: &[usize],
    first: usize,
    strip: &mut [f32],
) -> Vector<S> {
    let mut peaks = Vector::splat(simd, 0f32);
    with_span!(simd, first, values.columns, |at| {
        for (&key, step) in visible.iter().zip(strip.chunks_exact_mut(S::LANES)) {
            let channels = at.load(values.row(key));
            channels.store(step);
            channels.abs().int_max_into(&mut peaks);
        }
    });
    peaks
}

/// Runs `$body` on the register of a row that begins at `$start`, in a copy without masks if it is whole.
macro_rules! with_span {
    ($simd:expr, $start:expr, $length:expr, |$at:ident| $body:expr) => {
        if $start + S::LANES <= $length {
            let $at = Span::<S, 1>::new($simd, $start, S::LANES);
            $body
        } else {
            let $at = Span::<S, 1>::new($simd, $start, $length - $start);
            $body
        }
    };
}
use with_span;

struct Packer<'a> {
    layout: Layout,
    /// The zero point of floats that are codes already. Without one, bytes get a symmetric scale for each column.
    zero: Option<i32>,
    cells: &'a mut [u32],
    scales: &'a mut [f32],
    zeros: &'a mut Buffer,
}

impl<'a> Packer<'a> {
    #[inline(always)]
    fn new(layout: Layout, zero: Option<i32>, side: &'a mut Side) -> Self {
        let (cells, scales) = (side.cells.take(layout.cells()), side.scales.take(layout.columns));
        Self { layout, zero, cells, scales, zeros: &mut side.zeros }
    }

    /// `floats` holds a register for each position along the summed axis, and has room up to a multiple of four.
    /// `peaks` has the largest magnitude in each lane.
    #[inline(always)]
    fn add_strip<S: Simd>(&mut self, simd: S, index: usize, floats: &[f32], peaks: Vector<S>) {
        let (depth, size) = (self.layout.depth, self.layout.strip_cells());
        let cells = &mut self.cells[index * size..][..size];
        match self.layout.cell {
            Cell::Float => cells[..depth * S::LANES].copy_from_slice(bytemuck::cast_slice(&floats[..depth * S::LANES])),
            Cell::Halves => interleave::<S, 2, 1>(
                simd,
                depth,
                floats,
                cells,
                #[inline(always)]
                |values| values.shift_right(16),
            ),
            Cell::Bytes => {
                let mut scale = Vector::splat(simd, 1f32);
                if self.zero.is_none() {
                    scale = (peaks * (1.0 / 127.0)).at_least(f32::MIN_POSITIVE);
                    scale.store(&mut self.scales[index * S::LANES..]);
                }
                let (inverse, zero) = (scale.under(1.0), self.zero.unwrap_or(0) as f32 + ROUNDER);
                interleave::<S, 4, 1>(
                    simd,
                    depth,
                    floats,
                    cells,
                    #[inline(always)]
                    |values| values.mul_add(inverse, zero).and(0xff),
                );
                Layout::sum_columns(simd, cells);
            }
        }
    }

    #[inline(always)]
    fn finish(self) -> Right<'a> {
        let mut zeros = None;
        if let Some(zero) = self.zero.filter(|&zero| zero != 0) {
            let filled = self.zeros.take(self.layout.columns);
            filled.fill(zero);
            zeros = Some(&*filled);
        }
        let is_scaled = self.zero.is_some() || self.layout.cell == Cell::Bytes;
        Right {
            packed: Packed { layout: self.layout, cells: self.cells },
            scales: is_scaled.then_some(&*self.scales),
            zeros,
        }
    }
}

/// Joins the bits that `narrow` makes of each `PARTS` vectors into one vector of cells.
#[inline(always)]
pub(super) fn interleave<S: Simd, const PARTS: usize, const N: usize>(
    simd: S,
    depth: usize,
    floats: &[f32],
    cells: &mut [u32],
    narrow: impl Fn(Vector<S, N>) -> Vector<S, N>,
) {
    let (at, run) = (Span::<S, N>::new(simd, 0, S::LANES), N * S::LANES);
    let (bits, steps) = (32 / PARTS, floats.chunks_exact(PARTS * run).zip(cells.chunks_exact_mut(run)));
    for (parts, out) in steps.take(depth.div_ceil(PARTS)) {
        let mut cell = Vector::splat(simd, 0);
        for part in 0..PARTS {
            cell = cell.xor(narrow(at.load(&parts[part * run..])).shift_left((bits * part) as u32));
        }
        at.store(out, cell);
    }
    if !depth.is_multiple_of(PARTS) {
        let last = &mut cells[depth / PARTS * run..];
        at.store(last, at.load(last).and(u32::MAX >> (bits * (PARTS - depth % PARTS))));
    }
}
