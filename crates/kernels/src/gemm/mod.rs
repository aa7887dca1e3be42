//! Matrix products in f32, bf16 and 8-bit integers, against a right operand that is packed beforehand.
//!
//! All work on 32-bit [`Cell`]s of values that follow each other along the summed axis.

#[cfg(target_arch = "x86_64")]
mod amx;
mod bounded;
mod folding;
mod nibbles;
mod pack;
mod panel;
mod single;
mod tile;

pub use folding::Folding;
pub use nibbles::Nibbles;
pub use pack::{Cell, Layout, Packed};

use crate::{Isa, Matrix, MatrixMut};
use bounded::Bounded;
use bytemuck::cast_slice;
use panel::{FEW_ROWS, Panel};
use qfuse_simd::{Simd, dispatch};
use single::RowSums;
use std::ops::Range;

/// Blocks of columns that start at a multiple of this are made of whole tiles on every instruction set.
pub const COLUMN_GRAIN: usize = 48;
/// The same for rows.
pub const ROW_GRAIN: usize = 8;
/// Float products go through the summed axis in blocks this long, so that both operands stay in cache.
pub const FLOAT_DEPTH_BLOCK: usize = 768;

#[derive(Clone, Copy)]
pub enum Left<'a> {
    Floats(Matrix<'a, f32>),
    /// Unsigned codes. Every row must be readable up to a multiple of four bytes; what lies there is ignored.
    Codes(Matrix<'a, u8>),
    /// The bits of bf16 values. A row of odd length must be followed by a finite one.
    Halves(Matrix<'a, u16>),
}

impl<'a> Left<'a> {
    /// The kind of cell, and the rows as bytes with their length in values.
    #[inline(always)]
    fn parts(self) -> (Cell, Matrix<'a, u8>) {
        let bytes = |data, rows, columns, stride| Matrix { data, rows, columns, stride };
        match self {
            Self::Floats(left) => (Cell::Float, bytes(cast_slice(left.data), left.rows, left.columns, 4 * left.stride)),
            Self::Halves(left) => {
                (Cell::Halves, bytes(cast_slice(left.data), left.rows, left.columns, 2 * left.stride))
            }
            Self::Codes(left) => (Cell::Bytes, left),
        }
    }
}

/// What happens to the sums while they are in registers, in the order of the fields.
/// Row entries count from the left operand's first row, column entries from the packed matrix's first column.
#[derive(Clone, Copy, Default)]
pub struct Epilogue<'a> {
    /// The zero point of each row of codes.
    pub row_zeros: Option<&'a [i32]>,
    /// The zero point of each packed column, with each row's [`centred_sum`].
    pub column_zeros: Option<(&'a [i32], &'a [i32])>,
    /// Stops here and stores the bits of the `i32` sums.
    pub keep_integers: bool,
    pub row_scales: Option<&'a [f32]>,
    pub column_scales: Option<&'a [f32]>,
    pub bias: Option<&'a [f32]>,
    /// Adds to what the output holds.
    pub accumulate: bool,
    /// Has all the columns of the packed matrix.
    pub residual: Option<Matrix<'a, f32>>,
    pub relu: bool,
    /// Whether the output and the residual are too large to be in cache, so that asking for them early pays.
    pub is_cold: bool,
}

/// The sum of a row of codes, less its zero point each.
#[inline(always)]
pub fn centred_sum(codes: &[u8], zero: i32) -> i32 {
    codes.iter().fold(0, |sum: i32, &code| sum.wrapping_add(i32::from(code) - zero))
}

/// Multiplies `left` by some `columns` of `right`, which must start at a multiple of the lane count.
pub fn multiply(isa: Isa, left: Left, right: Packed, columns: Range<usize>, epilogue: &Epilogue, out: MatrixMut<f32>) {
    multiply_folded(isa, (left, None), right, columns, epilogue, out)
}

/// The same for rows that may be folded, in runs of whole cells.
pub fn multiply_folded(
    isa: Isa,
    left: (Left, Option<Folding>),
    right: Packed,
    columns: Range<usize>,
    epilogue: &Epilogue,
    out: MatrixMut<f32>,
) {
    dispatch!(isa, |simd| multiply_with(simd, left, right, 0, columns, epilogue, out))
}

/// Here `left` may cover only a part of the summed axis, from `first` on. Such a part has no zero points, and starts
/// and ends between cells unless it ends with the axis.
#[inline(always)]
pub(crate) fn multiply_with<S: Simd>(
    simd: S,
    (left, folding): (Left, Option<Folding>),
    right: Packed,
    first: usize,
    columns: Range<usize>,
    epilogue: &Epilogue,
    mut out: MatrixMut<f32>,
) {
    let (cell, left) = left.parts();
    let (layout, steps) = (right.layout, right.layout.steps_in(left.columns));
    assert!(cell == layout.cell && first + left.columns <= layout.depth);
    let is_blocked = cell == Cell::Float && steps > FLOAT_DEPTH_BLOCK && !epilogue.accumulate;
    let run = folding.filter(|_| is_blocked).map_or(steps, |folding| steps / folding.runs);
    let block = if is_blocked { run.div_ceil(run.div_ceil(FLOAT_DEPTH_BLOCK)) } else { steps };
    let folded = (left, folding.unwrap_or(Folding::plain(left.rows)));
    let mut bounded = Bounded::new(simd, folded, epilogue.row_zeros, layout, columns.len());
    let widest = if S::REGISTERS < 32 && left.rows > FEW_ROWS || bounded.is_some() { 2 } else { 3 };
    #[cfg(target_arch = "x86_64")]
    // SAFETY: only this function holds tiles, and it does not call itself.
    let mut tiles = unsafe { amx::tiles_for(simd, cell, left.rows, steps, columns.len(), folding) };
    #[cfg(target_arch = "x86_64")]
    let widest = if tiles.is_some() { 2 } else { widest };
    let is_single = cell == Cell::Bytes && left.rows == 1 && left.columns == layout.depth && folding.is_none();
    let (mut row_sums, mut first_step) = (is_single.then(|| RowSums::new(left.columns)), 0);
    let mut run_end = run;
    loop {
        let steps_here = first_step..run_end.min(first_step + block);
        let mut start = columns.start;
        while start < columns.end {
            let strips = match (columns.end - start).div_ceil(S::LANES) {
                4 => 2,
                strips => strips.min(widest),
            };
            let end = columns.end.min(start + strips * S::LANES);
            let out = out.block(0..out.rows(), start - columns.start..end - columns.start);
            let mut panel =
                Panel::new::<S>(folded, right, layout.steps_in(first), steps_here.clone(), start..end, epilogue, out);
            // After the last columns, the caller most likely goes on with the next rows.
            let (down, next) = if end < columns.end { (0, end) } else { (left.rows, columns.start) };
            panel.next = epilogue.is_cold.then_some((down, next as isize - start as isize));
            if let Some(sums) = &mut row_sums {
                panel = panel.after(sums.steps, S::LANES);
                panel.seeds = sums.of(simd, left.row(0), right, start..end, columns.end);
            }
            start = end;
            #[cfg(target_arch = "x86_64")]
            if const { S::LANES == qfuse_simd::Amx::SIDE }
                && let Some(tiles) = &mut tiles
            {
                // SAFETY: they were set up for these rows.
                qfuse_simd::outline!(simd, unsafe { panel.run_on_tiles(simd, tiles) });
                continue;
            }
            if const { S::PREFERS_BOUNDED }
                && let Some(bounded) = &mut bounded
            {
                qfuse_simd::outline!(simd, bounded.run(simd, &panel));
                continue;
            }
            panel.run(simd);
        }
        first_step = steps_here.end;
        if first_step == steps {
            break;
        }
        run_end += if first_step == run_end { run } else { 0 };
    }
    if let Some(bounded) = bounded {
        bounded.recycle();
    }
}
