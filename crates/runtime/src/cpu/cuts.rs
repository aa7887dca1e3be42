//! Cuts outputs into disjoint blocks, one a task. No sum is ever split, so results do not depend on the cuts.

use super::team::{Local, Team};
use qfuse_kernels::MatrixMut;
use std::{ops::Range, sync::Arc};

/// Less work than this, in rough cycles, is not worth moving to another core.
const SMALLEST_TASK: usize = 3000;
/// Tasks for each thread, so that those who finish early have something to take over.
const TASKS_PER_THREAD: usize = 4;

/// An axis in nearly equal parts that start at multiples of `grain`, laid end to end `repeats` times.
#[derive(Clone)]
pub(super) struct Cuts {
    length: usize,
    parts: usize,
    grain: usize,
    repeats: usize,
    /// Where each repeat starts and the last one ends, if they differ in length.
    starts: Option<Arc<Vec<usize>>>,
}

impl Cuts {
    pub fn new(length: usize, parts: usize, grain: usize) -> Self {
        Self { length, parts: parts.min(length.div_ceil(grain)).max(1), grain, repeats: 1, starts: None }
    }

    pub fn whole(length: usize) -> Self {
        Self::new(length, 1, 1)
    }

    /// All columns of each output, however many it has.
    pub fn whole_rows() -> Self {
        Self::whole(usize::MAX / 2)
    }

    pub fn repeated(self, repeats: usize) -> Self {
        Self { repeats: self.repeats * repeats, ..self }
    }

    /// Like [`Self::repeated`], for repeats no longer than this axis.
    pub fn at(self, starts: &Arc<Vec<usize>>) -> Self {
        Self { repeats: starts.len() - 1, starts: Some(starts.clone()), ..self }
    }

    pub fn count(&self) -> usize {
        self.parts * self.repeats
    }

    fn range(&self, index: usize) -> Range<usize> {
        let (repeat, part) = (index / self.parts, index % self.parts);
        let (base, length) = match &self.starts {
            Some(starts) => (starts[repeat], starts[repeat + 1] - starts[repeat]),
            None => (repeat * self.length, self.length),
        };
        let edge = |part: usize| (part * length.div_ceil(self.grain) / self.parts * self.grain).min(length);
        base + edge(part)..base + edge(part + 1)
    }
}

/// Outputs that tasks can share, each writing a block of its own.
pub(super) trait Divisible: Sync {
    type Block<'a>
    where
        Self: 'a;

    /// # Safety
    /// Blocks that are alive at the same time must not overlap.
    unsafe fn share(&self, rows: Range<usize>, columns: Range<usize>) -> Self::Block<'_>;
}

impl<T: Send> Divisible for MatrixMut<'_, T> {
    type Block<'a>
        = MatrixMut<'a, T>
    where
        Self: 'a;

    /// Columns past the edge are left out, so that matrices of different widths can be cut by rows together.
    unsafe fn share(&self, rows: Range<usize>, columns: Range<usize>) -> MatrixMut<'_, T> {
        // SAFETY: passed on to the caller.
        unsafe { MatrixMut::share(self, rows, columns.start.min(self.columns())..columns.end.min(self.columns())) }
    }
}

impl<D: Divisible> Divisible for Option<D> {
    type Block<'a>
        = Option<D::Block<'a>>
    where
        Self: 'a;

    unsafe fn share(&self, rows: Range<usize>, columns: Range<usize>) -> Self::Block<'_> {
        // SAFETY: passed on to the caller.
        self.as_ref().map(|inner| unsafe { inner.share(rows, columns) })
    }
}

impl<A: Divisible, B: Divisible> Divisible for (A, B) {
    type Block<'a>
        = (A::Block<'a>, B::Block<'a>)
    where
        Self: 'a;

    unsafe fn share(&self, rows: Range<usize>, columns: Range<usize>) -> Self::Block<'_> {
        // SAFETY: passed on to the caller.
        unsafe { (self.0.share(rows.clone(), columns.clone()), self.1.share(rows, columns)) }
    }
}

impl Team {
    /// How many tasks to make of work that takes about `cycles`.
    pub(super) fn tasks_for(&self, cycles: usize) -> usize {
        match (cycles / SMALLEST_TASK, self.threads()) {
            (_, 1) | (0, _) => 1,
            (tasks, threads) if tasks < threads => tasks,
            (tasks, threads) => (tasks / threads / TASKS_PER_THREAD).clamp(1, TASKS_PER_THREAD) * threads,
        }
    }

    /// Calls `body` on each block of a grid, with the block's rows and columns.
    pub(super) fn blocks<'a, D: Divisible>(
        &self,
        out: &'a mut D,
        (rows, columns): (Cuts, Cuts),
        body: impl Fn(Range<usize>, Range<usize>, D::Block<'a>, &mut Local) + Sync,
    ) {
        let out: &'a D = out;
        self.run(rows.count() * columns.count(), &|task, local| {
            let (rows, columns) = (rows.range(task / columns.count()), columns.range(task % columns.count()));
            if rows.is_empty() {
                return;
            }
            // SAFETY: each task runs once, the cuts do not overlap, and `out` is borrowed exclusively.
            body(rows.clone(), columns.clone(), unsafe { out.share(rows, columns) }, local);
        });
    }

    /// Calls `body` on stretches of `out`, which is made of items of `item` bytes, with the range of each one's items.
    pub(crate) fn stretches(
        &self,
        out: &mut [u8],
        item: usize,
        cycles: usize,
        body: impl Fn(Range<usize>, &mut [u8], &mut Local) + Sync,
    ) {
        let length = out.len();
        let grid = (Cuts::whole(1), Cuts::new(length, self.tasks_for(cycles), item * (256 / item).max(1)));
        self.blocks(&mut MatrixMut::new(out, 1, length), grid, |_, bytes, mut block, local| {
            body(bytes.start / item..bytes.end / item, block.row(0), local);
        });
    }
}
