//! One row of codes, as in decoding. Its time is that of reading the weights, and memory serves many streams at once
//! faster than the three of a tile. So the sums of many strips are made together, and the tiles only finish them.

use super::{Packed, panel::Seeds, tile::LINE_CELLS};
use qfuse_simd::{MAX_LANES, Simd, Vector, outline, with_best_dot};
use std::ops::Range;

const MOST_STRIPS: usize = 12;
/// The steps that a strip takes in its turn.
const TURN: usize = 4;
/// How far ahead in each strip its weights are asked for.
const CELLS_AHEAD: usize = 256;

pub(super) struct RowSums {
    sums: [i32; MOST_STRIPS * MAX_LANES],
    columns: Range<usize>,
    /// The steps that the sums cover.
    pub steps: usize,
}

impl RowSums {
    #[inline(always)]
    pub fn new(depth: usize) -> Self {
        Self { sums: [0; _], columns: 0..0, steps: depth / (4 * TURN) * TURN }
    }

    /// The sums of a panel's columns. Those of later panels, up to `end`, are made with them.
    #[inline(always)]
    pub fn of<S: Simd>(&mut self, simd: S, codes: &[u8], right: Packed, panel: Range<usize>, end: usize) -> Seeds {
        if panel.end > self.columns.end {
            self.columns = panel.start..end.min(panel.start + MOST_STRIPS * S::LANES);
            with_best_dot!(simd, outline!(simd, self.add_up(simd, codes, right)));
        }
        Seeds { first: self.sums[panel.start - self.columns.start..].as_ptr(), stride: 0 }
    }

    #[inline(always)]
    fn add_up<S: Simd>(&mut self, simd: S, codes: &[u8], right: Packed) {
        let (size, count) = (right.layout.strip_cells(), self.columns.len().div_ceil(S::LANES));
        let strips = &right.cells[self.columns.start / S::LANES * size..][..count * size];
        self.sums.fill(0);
        for (turn, codes) in codes.as_chunks::<{ 4 * TURN }>().0.iter().enumerate() {
            let (first, codes) = (turn * TURN * S::LANES, codes.as_chunks().0);
            // At its end, a strip asks for the start of the one that takes its place.
            let ahead = CELLS_AHEAD + if first + CELLS_AHEAD < size { 0 } else { (count - 1) * size };
            for (strip, sums) in strips.chunks_exact(size).zip(self.sums.chunks_exact_mut(S::LANES)) {
                let (cells, mut sum) = (&strip[first..][..TURN * S::LANES], Vector::load(simd, sums));
                for step in 0..TURN {
                    if (step * S::LANES).is_multiple_of(LINE_CELLS) {
                        simd.prefetch(cells.as_ptr().wrapping_add(ahead + step * S::LANES).cast());
                    }
                    sum = sum.dot_bytes(u32::from_le_bytes(codes[step]), Vector::load(simd, &cells[step * S::LANES..]));
                }
                sum.store(sums);
            }
        }
    }
}
