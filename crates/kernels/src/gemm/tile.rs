//! The micro-kernel: a tile of sums kept in registers from its first product to the end of its epilogue.

use super::{Cell, Epilogue, Packed};
use crate::{Matrix, MatrixMut};
use qfuse_simd::{Simd, Vector, outline};
use std::{ops::Range, ptr::null, slice};

const FLOAT: u8 = Cell::Float as u8;
const HALVES: u8 = Cell::Halves as u8;
const BYTES: u8 = Cell::Bytes as u8;

/// All rows of up to three strips of columns. `new` checks every bound that the raw pointers rely on.
pub(super) struct Panel {
    cell: Cell,
    rows: usize,
    columns: usize,
    steps: usize,
    /// Whether earlier steps have left their sums in `out`.
    resumes: bool,
    finishes: bool,
    keep_integers: bool,
    relu: bool,
    left: *const u8,
    left_stride: usize,
    right: *const u32,
    strip_cells: usize,
    out: *mut f32,
    out_stride: usize,
    // These are null where the epilogue has none.
    row_zeros: *const i32,
    row_sums: *const i32,
    row_scales: *const f32,
    column_zeros: *const i32,
    column_scales: *const f32,
    bias: *const f32,
    /// Rows to add, with their stride: what the output holds, and the residual.
    addends: [(*const f32, usize); 2],
}

#[inline(always)]
fn checked<T>(values: Option<&[T]>, range: Range<usize>) -> *const T {
    values.map_or(null(), |values| values[range].as_ptr())
}

impl Panel {
    #[inline(always)]
    pub(super) fn new<S: Simd>(
        left: Matrix<u8>,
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
        assert!(rows == 0 || (rows - 1) * left_stride + 4 * left_steps <= bytes.len());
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
            resumes: steps.start > 0,
            finishes: steps.end == left_steps,
            relu: epilogue.relu,
            keep_integers: epilogue.keep_integers,
            left: bytes.as_ptr().wrapping_add(4 * steps.start),
            left_stride,
            right: right.cells[first_cell..].as_ptr(),
            strip_cells: layout.strip_cells(),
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

    #[inline(always)]
    pub(super) fn run<S: Simd>(&self, simd: S) {
        match (self.cell, self.columns.div_ceil(S::LANES)) {
            (Cell::Float, 1) => self.by_height::<S, FLOAT, 1>(simd),
            (Cell::Float, 2) => self.by_height::<S, FLOAT, 2>(simd),
            (Cell::Float, 3) => self.by_height::<S, FLOAT, 3>(simd),
            (Cell::Bytes, 1) => self.by_height::<S, BYTES, 1>(simd),
            (Cell::Bytes, 2) => self.by_height::<S, BYTES, 2>(simd),
            (Cell::Bytes, 3) if const { S::REGISTERS >= 32 } => self.by_height::<S, BYTES, 3>(simd),
            (Cell::Halves, 1) if const { S::MAY_DOT_BF16 } => self.by_height::<S, HALVES, 1>(simd),
            (Cell::Halves, 2) if const { S::MAY_DOT_BF16 } => self.by_height::<S, HALVES, 2>(simd),
            (Cell::Halves, 3) if const { S::MAY_DOT_BF16 } => self.by_height::<S, HALVES, 3>(simd),
            _ => unreachable!("no tile fits this panel"),
        }
    }

    /// Covers the rows with tiles of full height and one shorter tile.
    #[inline(always)]
    fn by_height<S: Simd, const CELL: u8, const C: usize>(&self, simd: S) {
        let height = if S::REGISTERS >= 32 { 8 } else { 4 };
        let whole = self.rows / height * height;
        macro_rules! tiles {
            ($height:expr, $rows:expr; $($R:literal)*) => {
                match $height {
                    $($R if const { 4 * $R <= S::REGISTERS } => outline!(simd, self.tiles::<S, CELL, $R, C>(simd, $rows)),)*
                    _ => {}
                }
            };
        }
        if whole > 0 {
            tiles!(height, 0..whole; 4 8);
        }
        tiles!(self.rows - whole, whole..self.rows; 1 2 3 4 5 6 7);
    }

    #[inline(always)]
    fn tiles<S: Simd, const CELL: u8, const R: usize, const C: usize>(&self, simd: S, rows: Range<usize>) {
        // While they work, the tiles share out the job of fetching the next panel, a part of one strip each.
        let tiles = rows.len() / R;
        let pace = (4 * S::LANES).div_ceil((tiles / C).max(1));
        for tile in 0..tiles {
            let strip = self.right.wrapping_add((C + tile % C) * self.strip_cells);
            let ahead = strip.cast::<u8>().wrapping_add(tile / C * pace * self.steps);
            let row = rows.start + tile * R;
            // SAFETY: the tile's rows and strips lie inside the panel, whose bounds `new` checked.
            unsafe {
                let mut sums = self.start::<S, CELL, R, C>(simd, row);
                self.accumulate::<S, CELL, R, C>(simd, row, &mut sums, ahead, pace);
                self.finish::<S, CELL, R, C>(simd, row, sums);
            }
        }
    }

    /// How many of the panel's columns lie in a strip. Only the last can be short.
    #[inline(always)]
    fn width<S: Simd, const C: usize>(&self, strip: usize) -> usize {
        if strip + 1 < C { S::LANES } else { self.columns - strip * S::LANES }
    }

    /// Loads one strip's worth of an array with an entry for each of the panel's columns.
    #[inline(always)]
    unsafe fn load<S: Simd, const C: usize, T: bytemuck::Pod>(&self, simd: S, at: *const T, strip: usize) -> Vector<S> {
        // SAFETY: the caller passes such an array.
        Vector::load(simd, unsafe { slice::from_raw_parts(at.add(strip * S::LANES), self.width::<S, C>(strip)) })
    }

    #[inline(always)]
    unsafe fn start<S: Simd, const CELL: u8, const R: usize, const C: usize>(
        &self,
        simd: S,
        row: usize,
    ) -> [[Vector<S>; C]; R] {
        let mut sums = [[Vector::splat(simd, 0); C]; R];
        // SAFETY: as in `tiles`.
        unsafe {
            if CELL == BYTES && !self.row_zeros.is_null() {
                each!(r < R, c < C, {
                    let column_sums = self.right.add(c * self.strip_cells + self.steps * S::LANES);
                    let column_sums = Vector::load(simd, slice::from_raw_parts(column_sums, S::LANES));
                    sums[r][c] = column_sums.int_mul(self.row_zeros.add(row + r).read().wrapping_neg());
                });
            }
            if CELL == FLOAT && self.resumes {
                each!(
                    r < R,
                    c < C,
                    sums[r][c] = self.load::<S, C, _>(simd, self.out.add((row + r) * self.out_stride), c)
                );
            }
        }
        sums
    }

    #[inline(always)]
    unsafe fn accumulate<S: Simd, const CELL: u8, const R: usize, const C: usize>(
        &self,
        simd: S,
        row: usize,
        sums: &mut [[Vector<S>; C]; R],
        mut ahead: *const u8,
        pace: usize,
    ) {
        // SAFETY: as in `tiles`.
        unsafe {
            let (mut left, mut right) = (self.left.add(row * self.left_stride), self.right);
            for _ in 0..self.steps {
                simd.prefetch(ahead);
                let mut weights = [Vector::splat(simd, 0); C];
                for (c, weight) in weights.iter_mut().enumerate() {
                    *weight = Vector::load(simd, slice::from_raw_parts(right.add(c * self.strip_cells), S::LANES));
                }
                each!(r < R, c < C, {
                    let cell = left.add(r * self.left_stride).cast::<u32>().read_unaligned();
                    let sum = sums[r][c];
                    sums[r][c] = match CELL {
                        BYTES => sum.dot_bytes(cell, weights[c]),
                        HALVES => sum.dot_bf16(cell, weights[c]),
                        _ => weights[c].mul_add(cell, sum),
                    };
                });
                (left, right, ahead) = (left.add(4), right.add(S::LANES), ahead.wrapping_add(pace));
            }
        }
    }

    #[inline(always)]
    unsafe fn finish<S: Simd, const CELL: u8, const R: usize, const C: usize>(
        &self,
        simd: S,
        row: usize,
        mut sums: [[Vector<S>; C]; R],
    ) {
        // SAFETY: as in `tiles`.
        unsafe {
            if CELL == BYTES && !self.column_zeros.is_null() {
                each!(r < R, c < C, {
                    let zeros = self.load::<S, C, _>(simd, self.column_zeros, c);
                    sums[r][c] = sums[r][c].int_add(zeros.int_mul(self.row_sums.add(row + r).read().wrapping_neg()));
                });
            }
            if self.finishes && !self.keep_integers {
                if CELL == BYTES {
                    each!(r < R, c < C, sums[r][c] = sums[r][c].to_float());
                }
                if !self.row_scales.is_null() {
                    each!(r < R, c < C, sums[r][c] = sums[r][c] * self.row_scales.add(row + r).read());
                }
                let (mut scales, mut bias) = ([Vector::splat(simd, 1f32); C], [Vector::splat(simd, 0); C]);
                if !self.column_scales.is_null() {
                    each!(_r < 1, c < C, scales[c] = self.load::<S, C, _>(simd, self.column_scales, c));
                }
                if !self.bias.is_null() {
                    each!(_r < 1, c < C, bias[c] = self.load::<S, C, _>(simd, self.bias, c));
                }
                each!(r < R, c < C, sums[r][c] = sums[r][c].mul_add(scales[c], bias[c]));
                for (addend, stride) in self.addends {
                    if !addend.is_null() {
                        each!(
                            r < R,
                            c < C,
                            sums[r][c] = sums[r][c] + self.load::<S, C, _>(simd, addend.add((row + r) * stride), c)
                        );
                    }
                }
                if self.relu {
                    each!(r < R, c < C, sums[r][c] = sums[r][c].at_least(0.0));
                }
            }
            let (out, stride, last) = (self.out, self.out_stride, self.width::<S, C>(C - 1));
            let place = |r: usize, c: usize| out.add((row + r) * stride + c * S::LANES);
            if last == S::LANES {
                each!(r < R, c < C, sums[r][c].store(slice::from_raw_parts_mut(place(r, c), S::LANES)));
            } else {
                each!(r < R, c < C, sums[r][c].store(slice::from_raw_parts_mut(place(r, c), self.width::<S, C>(c))));
            }
        }
    }
}

/// Repeats `$body` for every register of a tile, unrolled in the source so that none is ever indexed in memory.
macro_rules! each {
    ($r:ident < $R:expr, $c:ident < $C:expr, $body:expr) => {
        each!(@unroll $r < $R, [0 1 2 3 4 5 6 7], each!(@unroll $c < $C, [0 1 2], $body))
    };
    (@unroll $index:ident < $count:expr, [$($value:literal)*], $body:expr) => {{$(
        if const { $value < $count } {
            let $index: usize = $value;
            $body;
        }
    )*}};
}
use each;
