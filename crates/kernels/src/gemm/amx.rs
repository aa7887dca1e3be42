//! Products of bytes on AMX. A strip's steps are its right operand as they lie. The tiles leave their sums in a small
//! block, from which the ordinary micro-kernel goes on with the last few steps and the epilogue.

use super::panel::{Panel, Seeds};
use super::{Cell, Folding};
use qfuse_simd::{Amx, Simd, Sums, Tiles};
use std::{mem::MaybeUninit, ops::Range};

const SIDE: usize = Amx::SIDE;
/// Below these, setting up the tiles and storing them costs more than they save.
const FEWEST_ROWS: usize = 5;
const FEWEST_CELL_PRODUCTS: usize = 1 << 13;

/// The tiles for a product of this size, if they are there and worth using.
///
/// # Safety
/// As for [`Amx::tiles`].
#[inline(always)]
pub(super) unsafe fn tiles_for<S: Simd>(
    simd: S,
    cell: Cell,
    rows: usize,
    steps: usize,
    columns: usize,
    folding: Option<Folding>,
) -> Option<Tiles> {
    let pays = rows >= FEWEST_ROWS && steps >= SIDE && rows * steps * columns >= FEWEST_CELL_PRODUCTS;
    // SAFETY: passed on to the caller.
    simd.amx()
        .filter(|_| cell == Cell::Bytes && pays && folding.is_none())
        .map(|amx| unsafe { amx.tiles(rows.min(SIDE)) })
}

impl Panel {
    /// # Safety
    /// `tiles` must come from [`tiles_for`] with this panel's rows.
    #[inline(always)]
    pub(super) unsafe fn run_on_tiles<S: Simd>(&self, simd: S, tiles: &mut Tiles) {
        let (blocks, steps) = (self.rows.div_ceil(2 * SIDE), self.steps / SIDE * SIDE);
        let rows = |block: usize| 2 * SIDE * block..self.rows.min(2 * SIDE * (block + 1));
        let mut sums = [const { MaybeUninit::<Sums>::uninit() }; 2];
        let (mut rest, mut waiting) = (self.after(steps, SIDE), None);
        // The epilogue runs a block behind, so that it overlaps the products and does not wait for their stores.
        for block in 0..=blocks {
            let finished = (block < blocks).then(
                #[inline(always)]
                || {
                    let (rows, sums) = (rows(block), &mut sums[block % 2]);
                    let fetched = (block * 2 * SIDE / blocks)..((block + 1) * 2 * SIDE / blocks);
                    // SAFETY: the rows are the panel's, and the caller vouches for the tiles.
                    let first = unsafe {
                        match (rows.len() > SIDE, self.columns > SIDE) {
                            (true, true) => self.block::<S, 2, 2>(simd, tiles, rows.clone(), fetched, sums),
                            (true, false) => self.block::<S, 2, 1>(simd, tiles, rows.clone(), fetched, sums),
                            (false, true) => self.block::<S, 1, 2>(simd, tiles, rows.clone(), fetched, sums),
                            (false, false) => self.block::<S, 1, 1>(simd, tiles, rows.clone(), fetched, sums),
                        }
                    };
                    (rows, sums.as_ptr().cast::<i32>().wrapping_sub(first * 2 * SIDE))
                },
            );
            if let Some((rows, first)) = std::mem::replace(&mut waiting, finished) {
                rest.seeds = Seeds { first, stride: 2 * SIDE };
                rest.run_bytes(simd, rows);
            }
        }
    }

    /// Stores the sums of `rows`, and gives the row that they start with. A short last tile moves up over rows that
    /// are done already. With each tile's depth it asks for the lines `fetched` of as much of the next panel.
    #[inline(always)]
    unsafe fn block<S: Simd, const R: usize, const C: usize>(
        &self,
        simd: S,
        tiles: &mut Tiles,
        rows: Range<usize>,
        fetched: Range<usize>,
        sums: &mut MaybeUninit<Sums>,
    ) -> usize {
        let last = rows.end.saturating_sub(SIDE);
        let first = if R == 2 { rows.start } else { last };
        for step in (0..self.steps / SIDE).map(|tile| tile * SIDE) {
            let left = [first, last].map(|row| self.left.wrapping_add(row * self.left_stride + 4 * step));
            let right = [0, 1].map(|strip| self.right.wrapping_add(strip * self.strip_cells + step * SIDE));
            // SAFETY: these rows, steps and `C` strips lie inside the panel, whose bounds `new` checked.
            unsafe { tiles.add_products::<R, C>(left, self.left_stride, right) };
            let next = self.right.wrapping_add(C * self.strip_cells + 2 * step * SIDE);
            fetched.clone().for_each(|line| simd.prefetch(next.wrapping_add(line * SIDE).cast()));
        }
        tiles.take_sums::<R, C>(sums, last - first);
        first
    }
}
