//! A panel of a product: its checked bounds, and the tiles that cover it.

use super::{Cell, Epilogue, Folding, Packed};
use crate::{Matrix, MatrixMut};
use qfuse_simd::{Simd, outline, with_best_dot};
use std::{ops::Range, ptr::null};

pub(super) const FLOAT: u8 = Cell::Float as u8;
pub(super) const HALVES: u8 = Cell::Halves as u8;
pub(super) const BYTES: u8 = Cell::Bytes as u8;
/// Bytes in the form of [`super::bounded`]. The kinds from `BYTES` on have integer sums.
pub(super) const BOUNDED: u8 = BYTES + 1;

/// With 16 registers, only this many rows take three strips at a time. More would spill a sum.
pub(super) const FEW_ROWS: usize = 2;

/// Sums that the panel starts from, with a row for each of its own. `first` is null where there are none.
#[derive(Clone, Copy)]
pub(super) struct Seeds {
    pub first: *const i32,
    pub stride: usize,
}

/// All rows of up to three strips of columns. `new` checks every bound that the raw pointers rely on.
#[derive(Clone, Copy)]
pub(super) struct Panel {
    pub cell: Cell,
    pub rows: usize,
    pub columns: usize,
    pub steps: usize,
    /// Whether the steps are all that the strips have.
    pub is_whole: bool,
    pub seeds: Seeds,
    /// Whether earlier steps have left their sums in `out`.
    pub resumes: bool,
    pub finishes: bool,
    pub keep_integers: bool,
    pub relu: bool,
    pub left: *const u8,
    pub left_stride: usize,
    pub folding: Folding,
    /// The steps in each of its runs.
    pub run_steps: usize,
    pub right: *const u32,
    pub strip_cells: usize,
    /// For an output that is not in cache, how many rows down and columns across the next panel starts.
    pub next: Option<(usize, isize)>,
    pub out: *mut f32,
    pub out_stride: usize,
    // These are null where the epilogue has none.
    pub row_zeros: *const i32,
    pub row_sums: *const i32,
    pub row_scales: *const f32,
    pub column_zeros: *const i32,
    pub column_scales: *const f32,
    pub bias: *const f32,
    /// Rows to add, with their stride: what the output holds, and the residual.
    pub addends: [(*const f32, usize); 2],
}

#[inline(always)]
fn checked<T>(values: Option<&[T]>, range: Range<usize>) -> *const T {
    values.map_or(null(), |values| values[range].as_ptr())
}

/// An exact quotient. Small products would feel a division, and mostly need none.
#[inline(always)]
fn parts_in(whole: usize, divisor: usize) -> usize {
    let quotient = if divisor == whole {
        1
    } else if divisor == 1 {
        whole
    } else {
        whole / divisor
    };
    assert!(quotient * divisor == whole);
    quotient
}

/// The rows of a whole tile. Without a byte dot product, widening the operands takes registers from it.
const fn tile_height<S: Simd>(cell: u8, strips: usize) -> usize {
    match S::REGISTERS {
        32.. => 8,
        _ if strips == 3 => FEW_ROWS,
        _ if cell >= BYTES && !S::DOTS_BYTES => 4,
        _ => 6,
    }
}

impl Panel {
    #[inline(always)]
    pub(super) fn new<S: Simd>(
        (left, folding): (Matrix<u8>, Folding),
        right: Packed,
        skipped_steps: usize,
        steps: Range<usize>,
        columns: Range<usize>,
        epilogue: &Epilogue,
        mut out: MatrixMut<f32>,
    ) -> Self {
        let (layout, rows) = (right.layout, out.rows());
        let (bytes, left_stride, left_steps) = (left.data, left.stride, layout.steps_in(left.columns));
        assert!(left.rows == rows && layout.lanes == S::LANES);
        let (first_byte, folding) = folding.part(steps.clone(), left_steps);
        let Folding { line_rows, line_stride, runs, run_stride } = folding;
        let (lines, run_steps) = (parts_in(rows, line_rows), parts_in(steps.len(), runs));
        let last_run = || (lines - 1) * line_stride + (line_rows - 1) * left_stride + (runs - 1) * run_stride;
        assert!(rows == 0 || first_byte + last_run() + 4 * run_steps <= bytes.len());
        assert!(
            layout.cells() <= right.cells.len()
                && steps.end <= left_steps
                && skipped_steps + left_steps <= layout.steps()
        );
        assert!(columns.start.is_multiple_of(S::LANES) && columns.end <= layout.columns);
        assert!(columns.len() == out.columns() && (epilogue.row_zeros.is_none() || steps.len() == layout.steps()));
        let (out, out_stride) = out.raw();
        let first_cell = columns.start / S::LANES * layout.strip_cells() + (skipped_steps + steps.start) * S::LANES;
        Self {
            cell: layout.cell,
            rows,
            columns: columns.len(),
            steps: steps.len(),
            is_whole: steps.len() == layout.steps(),
            seeds: Seeds { first: null(), stride: 0 },
            resumes: steps.start > 0,
            finishes: steps.end == left_steps,
            relu: epilogue.relu,
            keep_integers: epilogue.keep_integers,
            left: bytes.as_ptr().wrapping_add(first_byte),
            left_stride,
            folding,
            run_steps,
            right: right.cells[first_cell..].as_ptr(),
            strip_cells: layout.strip_cells(),
            next: None,
            out,
            out_stride,
            row_zeros: checked(epilogue.row_zeros, 0..rows),
            row_sums: checked(epilogue.column_zeros.map(|(_, sums)| sums), 0..rows),
            row_scales: checked(epilogue.row_scales, 0..rows),
            column_zeros: checked(epilogue.column_zeros.map(|(zeros, _)| zeros), columns.clone()),
            column_scales: checked(epilogue.column_scales, columns.clone()),
            addends: [
                (if epilogue.accumulate { out } else { null() }, out_stride),
                epilogue.residual.filter(|_| rows > 0).map_or((null(), 0), |residual| {
                    (residual.data[columns.start..(rows - 1) * residual.stride + columns.end].as_ptr(), residual.stride)
                }),
            ],
            bias: checked(epilogue.bias, columns),
        }
    }

    /// What is left of the panel after its first `steps`. It must not be folded.
    #[inline(always)]
    pub(super) fn after(&self, steps: usize, lanes: usize) -> Self {
        let (left, right) = (self.left.wrapping_add(4 * steps), self.right.wrapping_add(steps * lanes));
        Self { left, right, steps: self.steps - steps, run_steps: self.steps - steps, is_whole: false, ..*self }
    }

    #[inline(always)]
    pub(super) fn run<S: Simd>(&self, simd: S) {
        let rows = 0..self.rows;
        match (self.cell, self.columns.div_ceil(S::LANES)) {
            (Cell::Bytes, _) => with_best_dot!(simd, self.run_bytes(simd, rows)),
            (Cell::Float, 1) => self.by_height::<S, FLOAT, 1>(simd, rows),
            (Cell::Float, 2) => self.by_height::<S, FLOAT, 2>(simd, rows),
            (Cell::Float, 3) => self.by_height::<S, FLOAT, 3>(simd, rows),
            (Cell::Halves, 1) if const { S::MAY_DOT_BF16 } => self.by_height::<S, HALVES, 1>(simd, rows),
            (Cell::Halves, 2) if const { S::MAY_DOT_BF16 } => self.by_height::<S, HALVES, 2>(simd, rows),
            (Cell::Halves, 3) if const { S::MAY_DOT_BF16 } => self.by_height::<S, HALVES, 3>(simd, rows),
            _ => unreachable!("no tile fits this panel"),
        }
    }

    #[inline(always)]
    pub(super) fn run_bytes<S: Simd>(&self, simd: S, rows: Range<usize>) {
        match self.columns.div_ceil(S::LANES) {
            1 => self.by_height::<S, BYTES, 1>(simd, rows),
            2 => self.by_height::<S, BYTES, 2>(simd, rows),
            3 => self.by_height::<S, BYTES, 3>(simd, rows),
            _ => unreachable!("no tile fits this panel"),
        }
    }

    /// Covers each line of `rows` with the fewest tiles, of nearly equal heights: a short one would have too few
    /// sums to hide a product's latency.
    #[inline(always)]
    pub(super) fn by_height<S: Simd, const CELL: u8, const C: usize>(&self, simd: S, rows: Range<usize>) {
        let line_rows = self.folding.line_rows.min(rows.len());
        let (lines, count) =
            (parts_in(rows.len(), line_rows), line_rows.div_ceil(const { tile_height::<S>(CELL, C) }).max(1));
        let (short, taller) = (line_rows / count, line_rows % count);
        for (line, is_short) in (0..2 * lines).map(|index| (index / 2, index % 2 == 1)) {
            let (height, skipped, tiles) =
                if is_short { (short, taller * (short + 1), taller..count) } else { (short + 1, 0, 0..taller) };
            let (first, tiles) =
                (rows.start + line * line_rows + skipped, line * count + tiles.start..line * count + tiles.end);
            let left =
                self.left.wrapping_add(line * self.folding.line_stride + (rows.start + skipped) * self.left_stride);
            macro_rules! tiles {
                ($($R:literal)*) => {
                    match height {
                        _ if height == 0 || tiles.is_empty() => {}
                        $($R if const { $R <= tile_height::<S>(CELL, C) } => {
                            outline!(simd, self.tiles::<S, CELL, $R, C>(simd, (first, left), tiles, lines * count))
                        })*
                        _ => unreachable!("no tile is that tall"),
                    }
                };
            }
            tiles!(1 2 3 4 5 6 7 8);
        }
    }
}
