//! The micro-kernel: a tile of sums kept in registers from its first product to the end of its epilogue.

use super::{Cell, Epilogue, Packed};
use crate::{Matrix, MatrixMut};
use qfuse_simd::{Simd, Vector, outline, with_best_dot};
use std::{ops::Range, ptr::null, slice};

const FLOAT: u8 = Cell::Float as u8;
const HALVES: u8 = Cell::Halves as u8;
const BYTES: u8 = Cell::Bytes as u8;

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
    cell: Cell,
    pub rows: usize,
    pub columns: usize,
    pub steps: usize,
    /// Whether the steps are all that the strips have.
    is_whole: bool,
    pub seeds: Seeds,
    /// Whether earlier steps have left their sums in `out`.
    resumes: bool,
    finishes: bool,
    keep_integers: bool,
    relu: bool,
    pub left: *const u8,
    pub left_stride: usize,
    pub right: *const u32,
    pub strip_cells: usize,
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

/// The rows of a whole tile. Without a byte dot product, widening the operands takes registers from it.
const fn tile_height<S: Simd>(cell: u8, strips: usize) -> usize {
    match S::REGISTERS {
        32.. => 8,
        _ if strips == 3 => FEW_ROWS,
        _ if cell == BYTES && !S::DOTS_BYTES => 4,
        _ => 6,
    }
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
            is_whole: steps.len() == layout.steps(),
            seeds: Seeds { first: null(), stride: 0 },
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

    /// What is left of the panel after its first `steps`.
    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    pub(super) fn after(&self, steps: usize, lanes: usize) -> Self {
        let (left, right) = (self.left.wrapping_add(4 * steps), self.right.wrapping_add(steps * lanes));
        Self { left, right, steps: self.steps - steps, is_whole: false, ..*self }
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

    /// Covers `rows` with tiles of full height, and the rest with shorter ones.
    #[inline(always)]
    fn by_height<S: Simd, const CELL: u8, const C: usize>(&self, simd: S, mut rows: Range<usize>) {
        let full = const { tile_height::<S>(CELL, C) };
        while !rows.is_empty() {
            // Where tiles are narrow, two rows have too few sums to hide a product's latency. Seven or eight are halved.
            let halved = full == 6 && rows.len() > full && matches!(rows.len() % full, 1 | 2);
            let (height, count) = match rows.len() / full - usize::from(halved) {
                0 => (if halved { 4 } else { rows.len() }, 1),
                whole => (full, whole),
            };
            let here = rows.start..rows.start + height * count;
            rows.start = here.end;
            macro_rules! tiles {
                ($($R:literal)*) => {
                    match height {
                        $($R if const { $R <= tile_height::<S>(CELL, C) } => outline!(simd, self.tiles::<S, CELL, $R, C>(simd, here)),)*
                        _ => unreachable!("no tile is that tall"),
                    }
                };
            }
            tiles!(1 2 3 4 5 6 7 8);
        }
    }

    #[inline(always)]
    fn tiles<S: Simd, const CELL: u8, const R: usize, const C: usize>(&self, simd: S, rows: Range<usize>) {
        // While they work, the tiles share out the job of fetching the next panel, a part of one strip each.
        let tiles = rows.len() / R;
        let pace = (4 * S::LANES).div_ceil((tiles / C).max(1));
        let mut offsets = [Vector::splat(simd, 0); C];
        if CELL == BYTES && S::DOT_OFFSET != 0 {
            // SAFETY: the strips are the panel's.
            each!(_r < 1, c < C, offsets[c] = unsafe { self.column_sums(simd, c) }.int_mul(S::DOT_OFFSET));
        }
        for tile in 0..tiles {
            let strip = self.right.wrapping_add((C + tile % C) * self.strip_cells);
            let ahead = strip.cast::<u8>().wrapping_add(tile / C * pace * self.steps);
            let row = rows.start + tile * R;
            // SAFETY: the tile's rows and strips lie inside the panel, whose bounds `new` checked.
            unsafe {
                let mut sums = self.start::<S, CELL, R, C>(simd, row, offsets);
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

    /// The register of one of the panel's strips at a step. After the strip's last come its column sums.
    #[inline(always)]
    unsafe fn weights<S: Simd>(&self, simd: S, strip: usize, step: usize) -> Vector<S> {
        // SAFETY: the caller passes such a strip and step.
        Vector::load(simd, unsafe {
            slice::from_raw_parts(self.right.add(strip * self.strip_cells + step * S::LANES), S::LANES)
        })
    }

    /// The sums of a strip's columns over the panel's steps.
    #[inline(always)]
    unsafe fn column_sums<S: Simd>(&self, simd: S, strip: usize) -> Vector<S> {
        let mut sums = Vector::splat(simd, 0);
        // SAFETY: the caller passes one of the panel's strips.
        unsafe {
            if self.is_whole {
                return self.weights(simd, strip, self.steps);
            }
            for step in 0..self.steps {
                sums = sums.dot_bytes(0x0101_0101, self.weights(simd, strip, step));
            }
        }
        sums
    }

    #[inline(always)]
    unsafe fn start<S: Simd, const CELL: u8, const R: usize, const C: usize>(
        &self,
        simd: S,
        row: usize,
        offsets: [Vector<S>; C],
    ) -> [[Vector<S>; C]; R] {
        let mut sums = [offsets; R];
        // SAFETY: as in `tiles`.
        unsafe {
            if CELL == BYTES && !self.row_zeros.is_null() {
                each!(r < R, c < C, {
                    let zero = self.row_zeros.add(row + r).read();
                    sums[r][c] = offsets[c].int_add(self.weights(simd, c, self.steps).int_mul(zero.wrapping_neg()));
                });
            }
            if CELL == BYTES && !self.seeds.first.is_null() {
                each!(r < R, c < C, {
                    let seeds = self.seeds.first.wrapping_add((row + r) * self.seeds.stride + c * S::LANES);
                    sums[r][c] = sums[r][c].int_add(Vector::load(simd, slice::from_raw_parts(seeds, S::LANES)));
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
                each!(
                    _r < 1,
                    c < C,
                    weights[c] = Vector::load(simd, slice::from_raw_parts(right.add(c * self.strip_cells), S::LANES))
                );
                each!(r < R, c < C, {
                    let cell = left.add(r * self.left_stride).cast::<u32>().read_unaligned();
                    let sum = sums[r][c];
                    sums[r][c] = match CELL {
                        BYTES => sum.dot_offset_bytes(cell, weights[c]),
                        HALVES => sum.dot_bf16(simd, cell, weights[c]),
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
