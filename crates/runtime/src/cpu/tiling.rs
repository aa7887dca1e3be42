//! Cuts a product into tasks.

use super::{Team, cuts::Cuts};
use qfuse_kernels::gemm::{COLUMN_GRAIN, Layout, ROW_GRAIN};
use qfuse_simd::MAX_LANES;

/// About the most rows in a task. Its left operand and a panel of weights then share the second-level cache.
const MOST_ROWS: usize = 128;
/// A thread needs this many rows to itself before reading all the weights alone is cheaper than sharing rows.
const ROWS_TO_OWN: usize = 48;
/// The most bytes that a task should hold for its ending or as patches, or come back to for each block of the weights.
const MOST_HELD_BYTES: usize = 400 << 10;

pub(super) struct Tiling {
    pub layout: Layout,
    /// The matrices of the right operand, and the rows of the result for each.
    pub batches: usize,
    pub rows: usize,
    /// The blocks of the summed axis.
    pub blocks: usize,
    pub is_prepacked: bool,
    pub has_ending: bool,
    /// The size of a convolution's patch.
    pub patch_bytes: Option<usize>,
    /// Where each task must have whole lines of an image or a part of one, their length.
    pub line: Option<usize>,
}

/// Whole tiles are the fastest, unless they leave one thread with noticeably more to do than the others.
fn even_grain(length: usize, threads: usize, tile: usize, finest: usize) -> usize {
    let longest = length.div_ceil(tile * threads) * tile;
    if longest * threads > length + length / 32 { finest } else { tile }
}

impl Tiling {
    pub fn grid(&self, team: &Team) -> (Cuts, Cuts) {
        let (&Self { layout, batches, rows, blocks, .. }, threads) = (self, team.threads());
        // Reading the weights costs about as much as eight rows do.
        let tasks = team.tasks_for((layout.cells() * blocks).saturating_mul(rows.max(ROW_GRAIN) * batches) / 32);
        let (row_parts, column_parts) = if tasks == 1 || batches >= threads {
            (rows.div_ceil(MOST_ROWS), 1)
        } else if rows >= ROWS_TO_OWN * threads {
            let floats = if self.has_ending || blocks > 1 { 4 * layout.columns } else { 1 };
            let held = MOST_HELD_BYTES / floats.max(self.patch_bytes.unwrap_or(1)).max(1);
            (rows.div_ceil(held.clamp(4 * ROW_GRAIN, MOST_ROWS)).next_multiple_of(threads), 1)
        } else if !self.is_prepacked {
            (tasks.min(threads).max(rows.div_ceil(MOST_ROWS)), 1)
        } else {
            // Each task would gather the same patches again.
            (rows.div_ceil(MOST_ROWS), if self.patch_bytes.is_some() { tasks.min(threads) } else { tasks })
        };
        let tallest = rows.div_ceil(row_parts.max(1));
        let row_cuts = match self.line {
            Some(line) if line > tallest => Cuts::new(line, line.div_ceil(tallest), ROW_GRAIN).repeated(rows / line),
            Some(line) => Cuts::new(rows, row_parts, line),
            None => Cuts::new(rows, row_parts, even_grain(rows, threads, ROW_GRAIN, 1)),
        };
        let column_grain = even_grain(layout.columns, threads, COLUMN_GRAIN, MAX_LANES);
        (row_cuts.repeated(batches), Cuts::new(layout.columns, column_parts, column_grain))
    }
}
