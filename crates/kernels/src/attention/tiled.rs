//! The general algorithm of attention, which hands two cases to `lanes` and `single`.
//!
//! Keys and values are packed once. Queries then go through in small blocks, so that scores exist only for a few rows
//! at a time. Keys that the mask hides from every query are left out, and a block stops at the last key that it sees.

use super::ahead::NextHead;
use super::mask::Visibility;
use super::operands::{self, Operands, Right};
use super::{Plane, weights::Rounding};
use crate::gemm::{Cell, Epilogue, Left, ROW_GRAIN, centred_sum, multiply_with};
use crate::group::MOST_ROWS;
use crate::{Buffer, Isa, Matrix, MatrixMut, quantize};
use bytemuck::{cast_slice, cast_slice_mut};
use qfuse_scalar::Bend;
use qfuse_simd::{Simd, dispatch, outline, sweep, with_best_dot};
use std::ops::Range;

/// How many bytes of scores a block of queries aims for.
const SCORE_BYTES: usize = 16 << 10;
/// Keys and values beyond this size stream from outer caches, and are worth reusing for more queries at a time.
const CACHED_OPERAND_BYTES: usize = 512 << 10;
pub(super) const MOST_QUERIES: usize = 32;

/// A scale for each run of `block` tokens, or for each channel.
#[derive(Clone, Copy)]
pub(super) struct Line<'a> {
    pub scales: &'a [f32],
    pub stride: usize,
    pub block: usize,
}

impl Line<'_> {
    pub const ONE: Self = Self { scales: &[1.0], stride: 0, block: usize::MAX };

    #[inline(always)]
    pub fn at(&self, index: usize) -> f32 {
        self.scales[if self.stride == 0 { 0 } else { index / self.block * self.stride }]
    }
}

/// Operands that hold the values of their codes, less any zero point.
#[derive(Clone, Copy)]
pub(super) struct Coded<'a> {
    /// The narrowest cell that holds all of them exactly.
    pub cell: Cell,
    /// What makes bytes of the queries, keys, values and weights: unsigned on the left, signed on the right.
    pub zeros: [i32; 4],
    pub query_scales: Line<'a>,
    pub key_scales: Line<'a>,
    pub channel_scales: Line<'a>,
    /// Blocks of tokens among the values.
    pub value_scales: Line<'a>,
    pub rounding: Rounding<'a>,
}

#[derive(Clone, Copy)]
#[allow(clippy::large_enum_variant)]
pub(super) enum Scheme<'a> {
    Float,
    /// The tiles make the codes themselves, while they pack.
    Int8,
    Coded(Coded<'a>),
}

pub(super) struct Tiled<'a> {
    pub queries: Matrix<'a, f32>,
    pub keys: Matrix<'a, f32>,
    pub values: Matrix<'a, f32>,
    pub pasts: [Option<Matrix<'a, f32>>; 2],
    pub mask: Option<Plane<'a>>,
    pub is_one_token: bool,
    pub repeats_mask: bool,
    pub hiding_gap: f32,
    pub scale: f32,
    pub bend: Option<Bend>,
    pub scheme: Scheme<'a>,
    pub zero_undefined_rows: bool,
}

#[derive(Default)]
pub(super) struct Scratch {
    pub visibility: Visibility,
    pub operands: operands::Scratch,
    pub key_bias: Buffer,
    pub scores: Buffer,
    pub cells: Buffer,
    pub next_head: NextHead,
}

/// A block of rows that is about to be a left operand, in cells narrower than f32, with each row's coding.
pub(super) struct Rows<'a> {
    cell: Cell,
    bytes: &'a mut [u8],
    stride: usize,
    pub scales: [f32; MOST_QUERIES],
    zeros: [i32; MOST_QUERIES],
    sums: [i32; MOST_QUERIES],
}

impl Rows<'_> {
    #[inline(always)]
    pub fn codes(&mut self, row: usize, length: usize) -> &mut [u8] {
        &mut self.bytes[row * self.stride..][..length]
    }

    /// Narrows a row whose values the cells hold exactly.
    #[inline(always)]
    pub fn narrow<S: Simd>(&mut self, simd: S, row: usize, values: &[f32], zero: i32) {
        match self.cell {
            Cell::Float => {}
            Cell::Halves => {
                let halves: &mut [u16] = cast_slice_mut(self.codes(row, 2 * values.len() + 2));
                for (half, value) in halves.iter_mut().zip(values) {
                    *half = (value.to_bits() >> 16) as u16;
                }
                halves[values.len()] = 0;
            }
            Cell::Bytes => {
                let codes = self.codes(row, values.len());
                sweep!(simd, values.len(), |at| at.store_bytes(codes, at.load(values).to_int().int_add(zero)));
                (self.sums[row], self.zeros[row]) = (centred_sum(codes, zero), zero);
            }
        }
    }

    /// Some columns of the floats themselves, or of what was made of them.
    #[inline(always)]
    fn left<'b>(&'b self, floats: Matrix<'b, f32>, columns: Range<usize>) -> Left<'b> {
        let (rows, width) = (floats.rows, floats.columns);
        match self.cell {
            Cell::Float => Left::Floats(floats.columns(columns)),
            Cell::Halves => {
                Left::Halves(Matrix::strided(cast_slice(self.bytes), rows, width, self.stride / 2).columns(columns))
            }
            Cell::Bytes => Left::Codes(Matrix::strided(self.bytes, rows, width, self.stride).columns(columns)),
        }
    }

    #[inline(always)]
    fn epilogue<'b>(&'b self, right: &Right<'b>, has_zeros: bool) -> Epilogue<'b> {
        Epilogue {
            row_zeros: has_zeros.then_some(&self.zeros),
            column_zeros: right.zeros.map(|zeros| (zeros, &self.sums[..])),
            row_scales: Some(&self.scales),
            column_scales: right.scales,
            ..Epilogue::default()
        }
    }
}

impl Tiled<'_> {
    pub fn run(&self, isa: Isa, queries: Range<usize>, mut out: MatrixMut<f32>, scratch: &mut Scratch) {
        if self.values.rows == 0 {
            return (0..out.rows()).for_each(|row| out.row(row).fill(0.0));
        }
        if (self.queries.rows == 1 || self.is_one_token) && !matches!(self.scheme, Scheme::Coded(_)) {
            return dispatch!(isa, |simd| self.single_token(simd, isa, out, scratch));
        }
        dispatch!(isa, |simd| self.run_with(simd, isa, queries, out, scratch))
    }

    #[inline(always)]
    pub fn cell<S: Simd>(&self, simd: S) -> Cell {
        match self.scheme {
            Scheme::Float => Cell::Float,
            Scheme::Int8 => Cell::Bytes,
            Scheme::Coded(Coded { cell: Cell::Halves, .. }) if !simd.dots_bf16() => Cell::Float,
            Scheme::Coded(coded) => coded.cell,
        }
    }

    #[inline(always)]
    fn run_with<S: Simd>(
        &self,
        simd: S,
        isa: Isa,
        queries: Range<usize>,
        mut out: MatrixMut<f32>,
        scratch: &mut Scratch,
    ) {
        let (cell, depth) = (self.cell(simd), self.queries.columns);
        let (value_scales, weight_zero) = match self.scheme {
            Scheme::Coded(coded) => (coded.value_scales, coded.zeros[3]),
            _ => (Line::ONE, 0),
        };
        // Blocks of values are counted in tokens, so none may be left out between them.
        scratch.visibility.find(simd, self, value_scales.stride == 0);
        // Where products are far faster than the rest, or take one kind of byte, the GEMM knows best.
        if matches!(self.scheme, Scheme::Int8) && self.bend.is_none() && simd.block_height() == 1 && S::DOT_OFFSET == 0
        {
            return with_best_dot!(simd, outline!(simd, self.run_in_lanes(simd, queries, out, scratch)));
        }
        let (visibility, visible) = (&scratch.visibility, &scratch.visibility.keys[..]);
        let Operands { keys, values } = outline!(simd, self.pack(simd, visible, &mut scratch.operands));

        let full_width = keys.packed.layout.columns;
        let key_bias = self.key_bias(visible, full_width, &mut scratch.key_bias);
        let query_mask = self.mask.filter(|mask| mask.row_stride != 0);

        let streams = 4 * (keys.packed.cells.len() + values.packed.cells.len()) > CACHED_OPERAND_BYTES;
        let fewest = if cell == Cell::Bytes { simd.block_height().max(S::LANES).max(ROW_GRAIN) } else { ROW_GRAIN };
        let fitting = (SCORE_BYTES / (4 * full_width)).clamp(fewest, MOST_QUERIES);
        let block = if streams { MOST_QUERIES } else { 1 << fitting.ilog2() };
        let stride = (4 / cell as usize * (depth.max(full_width) + 1)).next_multiple_of(64);
        let (scores, bytes) = (scratch.scores.take::<f32>(block * full_width), scratch.cells.take(block * stride));
        let mut rows = Rows { cell, bytes, stride, scales: [0.0; _], zeros: [0; _], sums: [0; _] };
        for start in (queries.start / block * block..queries.end).step_by(block) {
            let block = start.max(queries.start)..queries.end.min(start + block);
            let (first, count) = (block.start, block.len());
            // By fixed groups of queries, so that the order of a row's sums does not depend on how tasks are cut.
            let group = first / MOST_QUERIES * MOST_QUERIES;
            let group = group..self.queries.rows.min(group + MOST_QUERIES);
            // A zero point of the weights needs the sums of whole columns.
            let reach = if weight_zero == 0 { visibility.reach(group) } else { visible.len() };
            let width = reach.next_multiple_of(S::LANES);
            let (seen, scores) = (width.min(visible.len()), &mut scores[..count * width]);

            let floats = self.queries.rows(block.clone());
            outline!(simd, self.encode_queries(simd, first, floats, &mut rows));
            let epilogue =
                Epilogue { bias: self.bend.is_none().then_some(key_bias), ..rows.epilogue(&keys, cell == Cell::Bytes) };
            multiply_with(
                simd,
                (rows.left(floats, 0..depth), None),
                keys.packed,
                0,
                0..width,
                &epilogue,
                MatrixMut::new(scores, count, width),
            );
            if self.bend.is_some() {
                self.bend(isa, scores);
                scores
                    .chunks_exact_mut(width)
                    .for_each(|row| row.iter_mut().zip(key_bias).for_each(|(score, bias)| *score += bias));
            }
            if let Some(mask) = query_mask {
                block
                    .clone()
                    .zip(scores.chunks_exact_mut(width))
                    .for_each(|(query, row)| mask.add_row(query, &visible[..seen], row));
            }

            outline!(simd, self.weigh(simd, isa, first, &visible[..seen], scores, &mut rows));
            let (weights, scales) = (Matrix::strided(scores, count, seen, width), rows.scales);
            for start in (0..seen).step_by(value_scales.block) {
                rows.scales = scales.map(|scale| scale * value_scales.at(start));
                let epilogue = Epilogue { accumulate: start > 0, ..rows.epilogue(&values, weight_zero != 0) };
                let left = rows.left(weights, start..seen.min(start.saturating_add(value_scales.block)));
                let out = out.block(block.start - queries.start..block.end - queries.start, 0..self.values.columns);
                multiply_with(simd, (left, None), values.packed, start, 0..self.values.columns, &epilogue, out);
            }
        }
    }

    /// What all queries add to their scores. It pads them to `width` with -∞, which spares the softmax short registers.
    #[inline(always)]
    pub fn key_bias<'b>(&self, visible: &[usize], width: usize, room: &'b mut Buffer) -> &'b [f32] {
        let bias = room.take::<f32>(width);
        if !self.repeats_mask {
            bias[..visible.len()].fill(0.0);
            bias[visible.len()..].fill(f32::NEG_INFINITY);
            if let Some(mask) = self.mask.filter(|mask| mask.row_stride == 0) {
                mask.add_row(0, visible, bias);
            }
        }
        bias
    }

    #[inline(always)]
    fn encode_queries<S: Simd>(&self, simd: S, first: usize, block: Matrix<f32>, rows: &mut Rows) {
        match &self.scheme {
            Scheme::Float => rows.scales.fill(1.0),
            Scheme::Int8 => {
                let mut codes = MatrixMut::strided(rows.bytes, block.rows, block.columns, rows.stride);
                for start in (0..block.rows).step_by(MOST_ROWS) {
                    let group = start..block.rows.min(start + MOST_ROWS);
                    let codings =
                        quantize::per_token_with(simd, block.rows(group.clone()), None, codes.rows_mut(group));
                    rows.scales[start..][..MOST_ROWS].copy_from_slice(&codings.scales);
                    rows.zeros[start..][..MOST_ROWS].copy_from_slice(&codings.zeros);
                }
            }
            Scheme::Coded(coded) => {
                for row in 0..block.rows {
                    rows.narrow(simd, row, block.row(row), coded.zeros[0]);
                    rows.scales[row] = coded.query_scales.at(first + row);
                }
            }
        }
        rows.scales.iter_mut().for_each(|scale| *scale *= self.scale);
    }
}
