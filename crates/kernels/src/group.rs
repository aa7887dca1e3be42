//! Rows that go through each pass of a kernel together.
//!
//! Reducing a row's register to one number is a long chain of shuffles, which for narrow rows takes longer than the
//! pass itself. A group folds its registers into each other instead, and has all the numbers at once.

use qfuse_simd::{MAX_LANES, Simd, Vector};
use std::ops::{Index, IndexMut};

pub const MOST_ROWS: usize = MAX_LANES;
/// The floats of a group should fit the second-level cache beside what streams through it.
const GROUP_BYTES: usize = 256 << 10;

/// How many rows of this many floats make a group.
pub fn rows_for(width: usize) -> usize {
    (GROUP_BYTES / (4 * width).max(1)).clamp(1, MOST_ROWS)
}

/// A register of partial results for each row.
#[derive(Clone, Copy)]
pub(crate) struct Partials<S: Simd>([Vector<S>; MOST_ROWS]);

/// Each row's result is the same wherever in the group it lies.
macro_rules! reductions {
    ($($name:ident $fold:ident;)*) => {$(
        #[inline(always)]
        pub fn $name(&self, rows: usize) -> [f32; MOST_ROWS] {
            let mut results = [0f32; MOST_ROWS];
            for first in (0..MOST_ROWS).step_by(S::LANES) {
                if first >= rows {
                    break;
                }
                let mut square = self.0;
                square[..S::LANES].copy_from_slice(&self.0[first..][..S::LANES]);
                // Each round halves the registers, and the lanes that a row has in them.
                for distance in [8, 4, 2, 1] {
                    for index in 0..if distance < S::LANES { distance } else { 0 } {
                        let [mut low, high] = square[index].zip(square[index + distance]);
                        high.$fold(&mut low);
                        square[index] = low;
                    }
                }
                square[0].store(&mut results[first..][..S::LANES]);
            }
            results
        }
    )*};
}

impl<S: Simd> Partials<S> {
    #[inline(always)]
    pub fn new(simd: S, start: f32) -> Self {
        Self([Vector::splat(simd, start); MOST_ROWS])
    }

    reductions! {
        sums add_into;
        maxima max_into;
        int_maxima int_max_into;
        uint_maxima uint_max_into;
    }
}

impl<S: Simd> Index<usize> for Partials<S> {
    type Output = Vector<S>;

    #[inline(always)]
    fn index(&self, row: usize) -> &Vector<S> {
        &self.0[row]
    }
}

impl<S: Simd> IndexMut<usize> for Partials<S> {
    #[inline(always)]
    fn index_mut(&mut self, row: usize) -> &mut Vector<S> {
        &mut self.0[row]
    }
}
