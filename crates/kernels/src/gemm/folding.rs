//! A left operand whose rows are windows over an image. They overlap, so it need not be copied into a matrix.

use std::ops::Range;

/// Where the rows lie, beyond the stride between neighbours. All distances are in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Folding {
    /// The rows come in lines of this many.
    pub line_rows: usize,
    pub line_stride: usize,
    /// Each row is in this many runs of equal length.
    pub runs: usize,
    pub run_stride: usize,
}

impl Folding {
    /// That of an ordinary matrix.
    #[inline(always)]
    pub(super) fn plain(rows: usize) -> Self {
        Self { line_rows: rows, line_stride: 0, runs: 1, run_stride: 0 }
    }

    /// Where some of a row's `all` steps start, and their runs. They are the whole row or lie in one run.
    #[inline(always)]
    pub(super) fn part(self, steps: Range<usize>, all: usize) -> (usize, Self) {
        if self.runs == 1 || steps.len() == all {
            return (4 * steps.start, self);
        }
        let length = all / self.runs;
        assert!(steps.start % length + steps.len() <= length);
        (steps.start / length * self.run_stride + 4 * (steps.start % length), Self { runs: 1, ..self })
    }
}
