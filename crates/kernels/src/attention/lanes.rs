//! Int8 attention with a query in each lane.
//!
//! The tiled algorithm has a query in each row, so each query's scale, peak and total cost a reduction across lanes.
//! Here they are plain vector operations, and the weights come out as the cells that the second product reads.
//! The codes and the integer sums are the same.

use super::ahead::Ahead;
use super::operands::{Operands, interleave};
use super::tiled::{MOST_QUERIES, Scratch, Tiled};
use super::weights::LOG2_255;
use crate::gemm::Packed;
use crate::quantize::Ends;
use crate::{Matrix, MatrixMut};
use qfuse_simd::{MAX_LANES, Simd, Span, Vector, outline};
use std::{f32::consts::LOG2_E, ops::Range};

/// The most keys or channels in a tile.
const HEIGHT: usize = 8;

const fn height<S: Simd>() -> usize {
    if S::REGISTERS >= 32 && S::LANES >= HEIGHT { HEIGHT } else { 4 }
}

/// Some queries of one head, with the keys that they see and room for their work.
struct Block<'a> {
    queries: Range<usize>,
    visible: &'a [usize],
    /// How many of them, in whole registers, need nothing from a mask that differs between queries.
    untouched: usize,
    key_bias: &'a [f32],
    operands: &'a Operands<'a>,
    /// Registers of queries, scores or results, for each channel or key.
    floats: &'a mut [f32],
    /// The codes of the queries, and then of the weights.
    cells: &'a mut [u32],
    mask_rows: &'a mut [f32],
    ahead: Ahead,
}

/// Adds to each of `sums` the products of `left`, a run of registers for each step, with one column of `right`.
#[inline(always)]
fn multiply<S: Simd, const N: usize>(
    simd: S,
    left: &[u32],
    right: Packed,
    first: usize,
    sums: &mut [Vector<S, N>; HEIGHT],
) {
    let (strip, lane) = (&right.cells[first / S::LANES * right.layout.strip_cells()..], first % S::LANES);
    let (run, right) = (N * S::LANES, &strip[lane..]);
    macro_rules! step {
        ($left:expr, $right:expr) => {{
            let left = Span::<S, N>::new(simd, 0, S::LANES).load($left);
            for column in 0..height::<S>() {
                sums[column] = sums[column].dot_bytes(left, $right[column]);
            }
        }};
    }
    // Two steps a turn, since the loop's own work competes with the products for the same ports.
    let pairs = left.chunks_exact(2 * run);
    let last = pairs.remainder();
    for (left, right) in pairs.zip(right.chunks_exact(2 * S::LANES)) {
        step!(left, right);
        step!(&left[run..], right[S::LANES..]);
    }
    if !last.is_empty() {
        step!(last, right[(left.len() / run - 1) * S::LANES..]);
    }
}

/// A register for each of the columns from `first` on, with a lane for each row. What the matrix lacks is zero.
#[inline(always)]
fn transposed<S: Simd>(simd: S, matrix: Matrix<f32>, first: usize) -> [Vector<S>; MAX_LANES] {
    let (mut square, width) = ([Vector::splat(simd, 0); MAX_LANES], S::LANES.min(matrix.columns - first));
    for (lane, register) in square.iter_mut().enumerate().take(S::LANES) {
        if lane < matrix.rows {
            *register = Vector::load(simd, &matrix.data[lane * matrix.stride + first..][..width]);
        }
    }
    Vector::transpose(&mut square);
    square
}

impl Tiled<'_> {
    #[inline(always)]
    pub(super) fn run_in_lanes<S: Simd>(
        &self,
        simd: S,
        queries: Range<usize>,
        mut out: MatrixMut<f32>,
        scratch: &mut Scratch,
    ) {
        let next_head = std::mem::take(&mut scratch.next_head);
        let (visibility, visible) = (&scratch.visibility, &scratch.visibility.keys[..]);
        let operands = outline!(simd, self.pack(simd, visible, &mut scratch.operands));
        let key_bias = self.key_bias(visible, operands.keys.packed.layout.columns, &mut scratch.key_bias);
        let longest = key_bias.len().max(self.queries.columns).max(self.values.columns).next_multiple_of(S::LANES);
        let (floats, mask_rows) =
            scratch.scores.take::<f32>(3 * S::LANES * longest).split_at_mut(2 * S::LANES * longest);
        let cells = scratch.cells.take::<u32>(2 * S::LANES * longest / 4);
        for start in (queries.start / (2 * S::LANES) * 2 * S::LANES..queries.end).step_by(2 * S::LANES) {
            let own = start.max(queries.start)..queries.end.min(start + 2 * S::LANES);
            let group = start / MOST_QUERIES * MOST_QUERIES;
            let visible = &visible[..visibility.reach(group..self.queries.rows.min(group + MOST_QUERIES))];
            let mut out = out.block(own.start - queries.start..own.end - queries.start, 0..self.values.columns);
            let tiles = visible.len().div_ceil(height::<S>()) + self.values.columns.div_ceil(height::<S>());
            let ahead = next_head.for_block(own.clone(), &mut out, tiles + visible.len().div_ceil(4));
            let untouched = visibility.untouched(own.clone()).min(visible.len()) / S::LANES * S::LANES;
            let block = Block {
                queries: own,
                visible,
                untouched,
                key_bias,
                operands: &operands,
                floats,
                cells,
                mask_rows,
                ahead,
            };
            match block.queries.len() > S::LANES {
                true => outline!(simd, self.attend_block::<S, 2>(simd, block, out)),
                false => outline!(simd, self.attend_block::<S, 1>(simd, block, out)),
            }
        }
    }

    #[inline(always)]
    fn attend_block<S: Simd, const N: usize>(&self, simd: S, mut block: Block, mut out: MatrixMut<f32>) {
        let (at, run) = (Span::<S, N>::new(simd, 0, S::LANES), N * S::LANES);
        let (keys, values) = (block.visible.len().next_multiple_of(height::<S>()), &block.operands.values);
        let mut peak = self.score::<S, N>(simd, &mut block);
        if self.mask.is_some_and(|mask| mask.row_stride != 0) {
            peak = self.add_query_mask::<S, N>(simd, &mut block);
        }

        // The sum of the unrounded weights only carries NaN along.
        let (mut total, mut unrounded) = (Vector::<S, N>::splat(simd, 0), Vector::<S, N>::splat(simd, 0));
        let weights = &mut block.cells[..block.visible.len().div_ceil(4) * run];
        for (scores, cells) in block.floats[..keys * run].chunks_exact(4 * run).zip(weights.chunks_exact_mut(run)) {
            block.ahead.turn(simd);
            let mut cell = Vector::splat(simd, 0);
            for part in 0..4 {
                let weight = (at.load(&scores[part * run..]) - peak).coarse_exp2(LOG2_E, LOG2_255);
                (cell, unrounded) = (cell.xor(weight.to_int().shift_left(8 * part as u32)), unrounded + weight);
            }
            total = total.dot_bytes(cell, 0x0101_0101);
            at.store(cells, cell);
        }
        let mut inverse = unrounded.mul_add(0.0, total.to_float()).under(1.0);
        if self.zero_undefined_rows {
            inverse = inverse.select_less(f32::INFINITY, inverse, 0.0);
        }

        let (channels, scales) = (self.values.columns, values.scales.unwrap_or_default());
        for (index, results) in
            block.floats.chunks_exact_mut(height::<S>() * run).take(channels.div_ceil(height::<S>())).enumerate()
        {
            block.ahead.turn(simd);
            let mut sums = [Vector::<S, N>::splat(simd, 0); HEIGHT];
            multiply(simd, weights, values.packed, index * height::<S>(), &mut sums);
            for channel in 0..height::<S>() {
                at.store(&mut results[channel * run..], sums[channel].to_float() * inverse);
            }
        }
        for first in (0..channels).step_by(S::LANES) {
            let (scales, results) =
                (Vector::load(simd, &scales[first..]), &block.floats[first * run..][..S::LANES * run]);
            for register in 0..N {
                let square = transposed(simd, Matrix::new(results, S::LANES, run), register * S::LANES);
                for (lane, &row) in square.iter().enumerate().take(S::LANES) {
                    if register * S::LANES + lane < out.rows() {
                        (row * scales).store(&mut out.row(register * S::LANES + lane)[first..]);
                    }
                }
            }
        }
    }

    /// Quantizes the queries, stores their scores, and gives the highest.
    #[inline(always)]
    fn score<S: Simd, const N: usize>(&self, simd: S, block: &mut Block) -> Vector<S, N> {
        let (at, run, depth) = (Span::<S, N>::new(simd, 0, S::LANES), N * S::LANES, self.queries.columns);
        let queries = self.queries.rows(block.queries.clone());
        for register in 0..N {
            let rows = queries.rows(register * S::LANES..queries.rows);
            for (first, out) in (0..depth).step_by(S::LANES).zip(block.floats.chunks_exact_mut(S::LANES * run)) {
                let square = transposed(simd, rows, first);
                for lane in 0..S::LANES {
                    square[lane].store(&mut out[lane * run + register * S::LANES..][..S::LANES]);
                }
            }
        }
        let mut ends = Ends::new(simd);
        block.floats[..depth * run].chunks_exact(run).for_each(
            #[inline(always)]
            |channel| ends.include_lanes(at.load(channel)),
        );
        let (scale, zero) = ends.coding();
        let (inverse, codes) = (scale.under(1.0), &mut block.cells[..depth.div_ceil(4) * run]);
        interleave::<S, 4, N>(
            simd,
            depth,
            block.floats,
            codes,
            #[inline(always)]
            |values| values.mul_add(inverse, zero).min(255.0).to_int().int_max(0),
        );

        let (scale, less_zero, keys) = (scale * self.scale, (zero * -1.0).to_int(), &block.operands.keys);
        let mut peak = Vector::splat(simd, f32::NEG_INFINITY);
        let tiles =
            block.floats.chunks_exact_mut(height::<S>() * run).take(block.visible.len().div_ceil(height::<S>()));
        for (index, scores) in tiles.enumerate() {
            block.ahead.turn(simd);
            let (first, mut sums) = (index * height::<S>(), [less_zero; HEIGHT]);
            let column_sums = &keys.packed.cells
                [(first / S::LANES + 1) * keys.packed.layout.strip_cells() - S::LANES + first % S::LANES..]
                [..height::<S>()];
            for key in 0..height::<S>() {
                sums[key] = less_zero.int_mul(column_sums[key]);
            }
            multiply(simd, codes, keys.packed, first, &mut sums);
            let (scales, bias) =
                (&keys.scales.unwrap_or_default()[first..][..height::<S>()], &block.key_bias[first..][..height::<S>()]);
            for key in 0..height::<S>() {
                let score = (sums[key].to_float() * scale).mul_add(scales[key], bias[key]);
                at.store(&mut scores[key * run..], score);
                peak = score.max(peak);
            }
        }
        peak
    }

    /// Adds a mask that differs between queries to the scores, and gives the highest.
    #[inline(always)]
    fn add_query_mask<S: Simd, const N: usize>(&self, simd: S, block: &mut Block) -> Vector<S, N> {
        let (run, masked) = (N * S::LANES, &block.visible[block.untouched..]);
        let (at, width) = (Span::<S, N>::new(simd, 0, S::LANES), masked.len().next_multiple_of(S::LANES));
        let (untouched, floats) = block.floats.split_at_mut(block.untouched * run);
        let mut peaks = [f32::NEG_INFINITY; 2 * MAX_LANES];
        for register in 0..if masked.is_empty() { 0 } else { N } {
            let rows = &mut block.mask_rows[..S::LANES * width];
            for (query, row) in block.queries.clone().skip(register * S::LANES).zip(rows.chunks_exact_mut(width)) {
                let (seen, beyond) = row.split_at_mut(masked.len());
                seen.fill(0.0);
                beyond.fill(f32::NEG_INFINITY);
                self.mask.inspect(
                    #[inline(always)]
                    |mask| mask.add_row(query, masked, seen),
                );
            }
            let (rows, mut peak) = (Matrix::new(rows, S::LANES, width), Vector::splat(simd, f32::NEG_INFINITY));
            for (index, scores) in floats[..width * run].chunks_exact_mut(S::LANES * run).enumerate() {
                let square = transposed(simd, rows, index * S::LANES);
                // Past the last tile, what the scores hold is left over, and may be NaN. That never becomes a peak.
                for key in 0..S::LANES {
                    let scores = &mut scores[key * run + register * S::LANES..][..S::LANES];
                    let score = Vector::load(simd, scores) + square[key];
                    score.store(scores);
                    peak = score.max(peak);
                }
            }
            peak.store(&mut peaks[register * S::LANES..]);
        }
        let mut peak = at.load(&peaks);
        for scores in untouched.chunks_exact(2 * run) {
            peak = at.load(scores).max(at.load(&scores[run..])).max(peak);
        }
        peak
    }
}
