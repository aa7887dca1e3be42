//! Weights of four bits. Each group of 32 along the summed axis has a whole multiplier from 1 to 16 for each column,
//! which takes its codes to ordinary 8-bit ones. So the sums stay exact integers and the epilogue stays as it is.
//!
//! A strip is its multipliers, four groups to a register; then four registers for each group, with the codes plus 8 of
//! two steps in each; and then its column sums.

use super::{COLUMN_GRAIN, Cell, Epilogue, Layout, Left, Packed, centred_sum, multiply_with};
use crate::{Buffer, Isa, Matrix, MatrixMut};
use qfuse_scalar::NIBBLE_GROUP;
use qfuse_simd::{Simd, Vector, dispatch, outline, with_best_dot};
use std::ops::Range;

const LOW_NIBBLES: u32 = 0x0f0f_0f0f;
const EACH_BYTE: i32 = 0x0101_0101;
/// Up to this many rows multiply the nibbles as they are. More repay widening them first.
const MOST_DIRECT_ROWS: usize = 2;

#[derive(Clone, Copy)]
pub struct Nibbles<'a> {
    /// That of the 8-bit codes which these stand for.
    pub layout: Layout,
    pub cells: &'a [u32],
}

fn strip_cells(layout: Layout) -> usize {
    let groups = layout.depth / NIBBLE_GROUP;
    (groups.div_ceil(4) + 4 * groups + 1) * layout.lanes
}

/// A group's multipliers and its codes.
#[inline(always)]
fn group<S: Simd>(simd: S, strip: &[u32], groups: usize, index: usize) -> (Vector<S>, &[u32]) {
    let multipliers =
        Vector::load(simd, &strip[index / 4 * S::LANES..][..S::LANES]).shift_right(8 * (index % 4) as u32);
    (multipliers.and(0xff), &strip[(groups.div_ceil(4) + 4 * index) * S::LANES..][..4 * S::LANES])
}

#[inline(always)]
fn halves<S: Simd>(simd: S, cells: &[u32]) -> [Vector<S>; 2] {
    let both = Vector::load(simd, cells);
    [both.and(LOW_NIBBLES), both.shift_right(4).and(LOW_NIBBLES)]
}

/// Writes a strip's steps as 8-bit codes.
#[inline(always)]
fn widen<S: Simd>(simd: S, strip: &[u32], groups: usize, out: &mut [u32]) {
    for (index, out) in out.chunks_exact_mut(8 * S::LANES).take(groups).enumerate() {
        let (multipliers, codes) = group(simd, strip, groups, index);
        // Offset by 128, no byte carries into its neighbour.
        let offset = multipliers.int_mul(-8).int_add(128).int_mul(EACH_BYTE);
        for (cells, out) in codes.chunks_exact(S::LANES).zip(out.chunks_exact_mut(2 * S::LANES)) {
            for (half, codes) in halves(simd, cells).into_iter().enumerate() {
                codes.int_mul(multipliers).int_add(offset).xor(0x8080_8080u32).store(&mut out[half * S::LANES..]);
            }
        }
    }
}

impl Nibbles<'_> {
    pub fn cells(layout: Layout) -> usize {
        layout.columns.div_ceil(layout.lanes) * strip_cells(layout)
    }

    /// Packs signed codes, one a byte, with a row of multipliers for each group.
    pub fn pack(isa: Isa, codes: Matrix<u8>, multipliers: Matrix<u8>, cells: &mut [u32]) {
        let (layout, groups, lanes) =
            (Layout::new(isa, Cell::Bytes, codes.rows, codes.columns), multipliers.rows, isa.lanes());
        assert!(codes.rows == groups * NIBBLE_GROUP && codes.columns == multipliers.columns);
        let factors = Layout { depth: groups, ..layout };
        let (mut wide, mut packed_factors) = (vec![0; layout.cells()], vec![0; factors.cells()]);
        layout.pack_codes(isa, codes, true, &mut wide);
        factors.pack_codes(isa, multipliers, true, &mut packed_factors);
        let sources =
            wide.chunks_exact_mut(layout.strip_cells()).zip(packed_factors.chunks_exact(factors.strip_cells()));
        for (strip, (wide, packed_factors)) in cells.chunks_exact_mut(strip_cells(layout)).zip(sources) {
            let (head, rest) = strip.split_at_mut(factors.steps() * lanes);
            head.copy_from_slice(&packed_factors[..head.len()]);
            for (out, two_steps) in rest.chunks_exact_mut(lanes).zip(wide.chunks_exact(2 * lanes)) {
                let nibbles = |cell: u32| (cell ^ 0x0808_0808) & LOW_NIBBLES;
                (0..lanes)
                    .for_each(|lane| out[lane] = nibbles(two_steps[lane]) | nibbles(two_steps[lanes + lane]) << 4);
            }
            dispatch!(isa, |simd| {
                widen(simd, strip, groups, wide);
                Layout::sum_columns(simd, wide);
            });
            strip[strip_cells(layout) - lanes..].copy_from_slice(&wide[wide.len() - lanes..]);
        }
    }

    /// As [`super::multiply`], for an epilogue with both zero points of rows and both scales, and nothing else but a bias.
    pub fn multiply(
        self,
        isa: Isa,
        left: Matrix<u8>,
        columns: Range<usize>,
        epilogue: &Epilogue,
        mut out: MatrixMut<f32>,
        room: &mut Buffer,
    ) {
        let groups = self.layout.depth / NIBBLE_GROUP;
        let strips = |first: usize| {
            self.cells[first / isa.lanes() * strip_cells(self.layout)..].chunks_exact(strip_cells(self.layout))
        };
        dispatch!(isa, |simd| {
            if left.rows <= MOST_DIRECT_ROWS {
                for row in 0..left.rows {
                    let (codes, strips, out) = (left.row(row), strips(columns.start), out.row(row));
                    with_best_dot!(
                        simd,
                        outline!(simd, direct(simd, codes, row, strips, columns.start, epilogue, out, room))
                    );
                }
                return;
            }
            for start in columns.clone().step_by(COLUMN_GRAIN) {
                let layout = Layout { columns: COLUMN_GRAIN.min(columns.end - start), ..self.layout };
                let cells = room.take::<u32>(layout.cells());
                for (wide, strip) in cells.chunks_exact_mut(layout.strip_cells()).zip(strips(start)) {
                    widen(simd, strip, groups, wide);
                    wide[layout.steps() * layout.lanes..].copy_from_slice(&strip[strip.len() - layout.lanes..]);
                }
                let [column_scales, bias] =
                    [epilogue.column_scales, epilogue.bias].map(|values| values.map(|values| &values[start..]));
                let (epilogue, first) = (Epilogue { column_scales, bias, ..*epilogue }, start - columns.start);
                let out = out.block(0..left.rows, first..first + layout.columns);
                multiply_with(
                    simd,
                    (Left::Codes(left), None),
                    Packed { layout, cells },
                    0,
                    0..layout.columns,
                    &epilogue,
                    out,
                );
            }
        })
    }
}

/// One row by the nibbles themselves, which reads half the bytes that 8-bit weights have.
#[allow(clippy::too_many_arguments)]
#[inline(always)]
fn direct<'a, S: Simd>(
    simd: S,
    codes: &[u8],
    row: usize,
    strips: impl Iterator<Item = &'a [u32]>,
    first: usize,
    epilogue: &Epilogue,
    out: &mut [f32],
    room: &mut Buffer,
) {
    let Epilogue { row_zeros: Some(zeros), row_scales: Some(scales), column_scales: Some(column_scales), bias, .. } =
        *epilogue
    else {
        panic!("4-bit weights need zero points and scales");
    };
    // Each group's sum starts where it takes the 8 off its codes again.
    let (groups, codes) = (codes.len() / NIBBLE_GROUP, codes.as_chunks::<NIBBLE_GROUP>().0);
    let starts = room.take::<i32>(groups);
    starts.iter_mut().zip(codes).for_each(|(start, codes)| *start = -8 * centred_sum(codes, 0));
    for ((strip, out), column) in strips.zip(out.chunks_mut(S::LANES)).zip((first..).step_by(S::LANES)) {
        let mut total = Vector::load(simd, &strip[strip.len() - S::LANES..]).int_mul(-zeros[row]);
        for (index, (codes, &start)) in codes.iter().zip(&*starts).enumerate() {
            let ((multipliers, weights), mut sums) =
                (group(simd, strip, groups, index), [start, 0].map(|start| Vector::splat(simd, start)));
            for (cells, eight) in weights.chunks_exact(S::LANES).zip(codes.as_chunks::<8>().0) {
                simd.prefetch(cells.as_ptr().wrapping_add(1024).cast());
                for (half, weights) in halves(simd, cells).into_iter().enumerate() {
                    sums[half] = sums[half].dot_bytes(u32::from_le_bytes(eight.as_chunks().0[half]), weights);
                }
            }
            total = total.int_add(sums[0].int_add(sums[1]).int_mul(multipliers));
        }
        let bias = Vector::load(simd, bias.map_or(&[][..], |bias| &bias[column..]));
        (total.to_float() * scales[row]).mul_add(Vector::load(simd, &column_scales[column..]), bias).store(out);
    }
}
