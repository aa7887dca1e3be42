//! The packed form of a right operand: strips of one register's width of columns.
//! A strip is one register of cells for each step along the summed axis, then one of integer column sums.

use crate::{Isa, Matrix};
use qfuse_simd::{Simd, Vector, dispatch};

/// What 32 bits of an operand hold along the summed axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cell {
    Float = 1,
    /// Two bf16 values. Only for processors that have their dot product.
    Halves = 2,
    Bytes = 4,
}

/// The sizes of a packed matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    pub(crate) lanes: usize,
    pub cell: Cell,
    pub depth: usize,
    pub columns: usize,
}

#[derive(Clone, Copy)]
pub struct Packed<'a> {
    pub layout: Layout,
    pub cells: &'a [u32],
}

impl Packed<'_> {
    /// Reads back the bytes of one column, as [`Layout::pack_columns`] takes floats and signed codes.
    pub fn column(self, column: usize, out: &mut [u8]) {
        let lanes = self.layout.lanes;
        let cells = self.cells[column / lanes * self.layout.strip_cells() + column % lanes..].iter().step_by(lanes);
        let (whole, rest) = out.as_chunks_mut();
        let mut cells = cells.map(|cell| cell.to_le_bytes());
        whole.iter_mut().zip(&mut cells).for_each(|(out, cell)| *out = cell);
        rest.iter_mut().zip(cells.flatten()).for_each(|(out, byte)| *out = byte);
    }
}

impl Layout {
    pub fn new(isa: Isa, cell: Cell, depth: usize, columns: usize) -> Self {
        Self { lanes: isa.lanes(), cell, depth, columns }
    }

    #[inline(always)]
    pub(crate) fn steps(self) -> usize {
        self.steps_in(self.depth)
    }

    #[inline(always)]
    pub(crate) fn steps_in(self, depth: usize) -> usize {
        (depth + self.cell as usize - 1) >> (self.cell as usize).trailing_zeros()
    }

    #[inline(always)]
    pub(crate) fn strip_cells(self) -> usize {
        (self.steps() + 1) * self.lanes
    }

    #[inline(always)]
    pub fn cells(self) -> usize {
        self.columns.div_ceil(self.lanes) * self.strip_cells()
    }

    /// Packs a matrix of floats into `cells`.
    pub fn pack_floats(self, isa: Isa, matrix: Matrix<f32>, cells: &mut [u32]) {
        assert_eq!(self, Self::new(isa, Cell::Float, matrix.rows, matrix.columns));
        dispatch!(isa, |simd| {
            for step in 0..self.depth {
                self.pack_float_row(simd, step, matrix.row(step), cells);
            }
        })
    }

    #[inline(always)]
    pub(crate) fn pack_float_row<S: Simd>(self, simd: S, step: usize, row: &[f32], cells: &mut [u32]) {
        for (strip, values) in row.chunks(S::LANES).enumerate() {
            Vector::load(simd, values).store(&mut cells[strip * self.strip_cells() + step * S::LANES..]);
        }
    }

    /// Packs a matrix of codes as signed bytes. Unsigned ones move down by 128, and so must their zero points.
    pub fn pack_codes(self, isa: Isa, matrix: Matrix<u8>, signed: bool, cells: &mut [u32]) {
        assert_eq!(self, Self::new(isa, Cell::Bytes, matrix.rows, matrix.columns));
        dispatch!(isa, |simd| self.interleave(simd, matrix, signed, cells))
    }

    #[inline(always)]
    fn interleave<S: Simd>(self, simd: S, matrix: Matrix<u8>, signed: bool, cells: &mut [u32]) {
        let (flip, whole) = (if signed { 0 } else { 0x8080_8080 }, self.columns / S::LANES);
        for step in 0..self.steps() {
            // A short last step reads its last row again, and `present` blanks the repeats.
            let rows = [0, 1, 2, 3].map(|row| matrix.row((4 * step + row).min(self.depth - 1)));
            let present = u32::MAX >> (8 * (4 * step + 4).saturating_sub(self.depth));
            let cell = |bytes: [u8; 4]| (u32::from_le_bytes(bytes) ^ flip) & present;
            for strip in 0..self.columns.div_ceil(S::LANES) {
                let out = &mut cells[strip * self.strip_cells() + step * S::LANES..][..S::LANES];
                if strip < whole {
                    let [a, b, c, d] = rows.map(|row| &row[strip * S::LANES..][..S::LANES]);
                    let mut packed = [0; qfuse_simd::MAX_LANES];
                    for lane in 0..S::LANES {
                        packed[lane] = cell([a[lane], b[lane], c[lane], d[lane]]);
                    }
                    out.copy_from_slice(&packed[..S::LANES]);
                } else {
                    out.fill(0);
                    for (out, column) in out.iter_mut().zip(strip * S::LANES..self.columns) {
                        *out = cell(rows.map(|row| row[column]));
                    }
                }
            }
        }
        for strip in cells[..self.cells()].chunks_exact_mut(self.strip_cells()) {
            Self::sum_columns(simd, strip);
        }
    }

    /// Packs floats or codes, given as bytes with one row for each column. `flip` is 0x80 for unsigned codes.
    pub fn pack_columns(self, isa: Isa, columns: Matrix<u8>, flip: u8, cells: &mut [u32]) {
        assert!(columns.rows == self.columns && columns.columns == 4 * self.depth / self.cell as usize);
        for (index, strip) in cells[..self.cells()].chunks_exact_mut(self.strip_cells()).enumerate() {
            strip.fill(0);
            for lane in 0..self.lanes.min(self.columns - index * self.lanes) {
                let (whole, rest) = columns.row(index * self.lanes + lane).as_chunks::<4>();
                let last = std::array::from_fn(|byte| rest.get(byte).copied().unwrap_or(flip));
                let all =
                    whole.iter().chain([&last]).map(|bytes| u32::from_le_bytes(*bytes) ^ u32::from_le_bytes([flip; 4]));
                strip[lane..].iter_mut().step_by(self.lanes).zip(all).for_each(|(out, cell)| *out = cell);
            }
            dispatch!(isa, |simd| Self::sum_columns(simd, strip));
        }
    }

    /// Fills a strip's last register from its steps.
    #[inline(always)]
    pub(crate) fn sum_columns<S: Simd>(simd: S, strip: &mut [u32]) {
        let (steps, sums) = strip.split_at_mut(strip.len() - S::LANES);
        let zero = Vector::splat(simd, 0);
        let mut total = zero;
        for step in steps.chunks_exact(S::LANES) {
            total = total.int_add(zero.dot_bytes(0x0101_0101, Vector::load(simd, step)));
        }
        total.store(sums);
    }
}
