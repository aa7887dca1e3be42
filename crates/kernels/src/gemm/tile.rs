//! The micro-kernel: a tile of sums kept in registers from its first product to the end of its epilogue.

use super::bounded::RAISE;
use super::panel::{BOUNDED, BYTES, FLOAT, HALVES, Panel};
use crate::traffic::LINE_BYTES;
use qfuse_simd::{Simd, Vector};
use std::{ops::Range, slice};

pub(super) const LINE_CELLS: usize = LINE_BYTES / 4;

/// A turn of the loop finds each row's address, and that work competes with the products for the same ports.
/// Only the large tiles, which do most of the work, are worth the longer code.
const fn steps_a_turn<S: Simd>(rows: usize, strips: usize) -> usize {
    if 16 * rows * strips >= 7 * S::REGISTERS && S::LANES >= 8 { 4 } else { 1 }
}

impl Panel {
    /// Runs some of the panel's `count` tiles, from the row `first` on, which starts at `left`.
    #[inline(always)]
    pub(super) fn tiles<S: Simd, const CELL: u8, const R: usize, const C: usize>(
        &self,
        simd: S,
        (first, mut left): (usize, *const u8),
        tiles: Range<usize>,
        count: usize,
    ) {
        let mut offsets = [Vector::splat(simd, 0); C];
        if CELL == BYTES && S::DOT_OFFSET != 0 {
            // SAFETY: the strips are the panel's.
            each!(_r < 1, c < C, offsets[c] = unsafe { self.column_sums(simd, c) }.int_mul(S::DOT_OFFSET));
        }
        // While they work, the tiles share out the job of fetching the next panel, a stretch of its strips each.
        let every = count * LINE_CELLS / S::LANES;
        let share = self.steps.div_ceil(every) * LINE_CELLS;
        for columns in [self.column_scales, self.bias].into_iter().filter(|columns| !columns.is_null()) {
            each!(_r < 1, c < C, simd.prefetch(columns.wrapping_add((C + c) * S::LANES).cast()));
        }
        for (tile, row) in tiles.zip((first..).step_by(R)) {
            if let Some(next) = self.next {
                self.fetch_rows(simd, row..row + R, next);
            }
            let ahead = self.right.wrapping_add(C * self.strip_cells + tile * share);
            // SAFETY: the tile's rows and strips lie inside the panel, whose bounds `Panel::new` checked.
            unsafe {
                let mut sums = self.start::<S, CELL, R, C>(simd, row, offsets);
                self.accumulate::<S, CELL, R, C>(simd, left, &mut sums, ahead, every);
                self.finish::<S, CELL, R, C>(simd, row, sums);
            }
            left = left.wrapping_add(R * self.left_stride);
        }
    }

    /// Asks for what the next panel's epilogue will read and write in these rows.
    /// It needs no instruction set, so all tiles can share one copy.
    #[inline(never)]
    fn fetch_rows<S: Simd>(&self, simd: S, rows: Range<usize>, (down, across): (usize, isize)) {
        for (first, stride) in [(self.out.cast_const(), self.out_stride), self.addends[1]] {
            for row in rows.clone().filter(|_| !first.is_null()) {
                let start = first.wrapping_add((row + down) * stride).wrapping_offset(across);
                each!(_r < 1, c < 3, simd.prefetch(start.wrapping_add(c * S::LANES).cast()));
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
            if CELL >= BYTES && !self.row_zeros.is_null() {
                each!(r < R, c < C, {
                    let zero = self.row_zeros.add(row + r).read();
                    sums[r][c] = offsets[c].int_add(self.weights(simd, c, self.steps).int_mul(zero.wrapping_neg()));
                });
            }
            if CELL >= BYTES && !self.seeds.first.is_null() {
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
        first: *const u8,
        sums: &mut [[Vector<S>; C]; R],
        mut ahead: *const u32,
        every: usize,
    ) {
        let turn = const { steps_a_turn::<S>(R, C) };
        // SAFETY: as in `tiles`.
        unsafe {
            let mut wait = 0;
            for run in 0..self.folding.runs {
                let (mut left, mut right) =
                    (first.add(run * self.folding.run_stride), self.right.add(run * self.run_steps * S::LANES));
                for _ in 0..self.run_steps / turn {
                    while wait < turn {
                        each!(_r < 1, c < C, simd.prefetch(ahead.wrapping_add(c * self.strip_cells).cast()));
                        (ahead, wait) = (ahead.wrapping_add(LINE_CELLS), wait + every);
                    }
                    each!(step < steps_a_turn::<S>(R, C), _c < 1, {
                        self.step::<S, CELL, R, C>(simd, left.add(4 * step), right.add(step * S::LANES), sums)
                    });
                    (left, right, wait) = (left.add(4 * turn), right.add(turn * S::LANES), wait - turn);
                }
                for step in 0..self.run_steps % turn {
                    self.step::<S, CELL, R, C>(simd, left.add(4 * step), right.add(step * S::LANES), sums);
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn step<S: Simd, const CELL: u8, const R: usize, const C: usize>(
        &self,
        simd: S,
        left: *const u8,
        right: *const u32,
        sums: &mut [[Vector<S>; C]; R],
    ) {
        let mut weights = [Vector::splat(simd, 0); C];
        // SAFETY: the caller passes one of the panel's steps, in the tile's first row and first strip.
        unsafe {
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
                    BOUNDED => sum.dot_bounded_bytes(weights[c].xor(RAISE), cell),
                    HALVES => sum.dot_bf16(simd, cell, weights[c]),
                    _ => weights[c].mul_add(cell, sum),
                };
            });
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
            if CELL >= BYTES && !self.column_zeros.is_null() {
                each!(r < R, c < C, {
                    let zeros = self.load::<S, C, _>(simd, self.column_zeros, c);
                    sums[r][c] = sums[r][c].int_add(zeros.int_mul(self.row_sums.add(row + r).read().wrapping_neg()));
                });
            }
            if self.finishes && !self.keep_integers {
                if CELL >= BYTES {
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
