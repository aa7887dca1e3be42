//! How a pass that works in cache shares its time with main memory.

use qfuse_simd::{Simd, Span};
use std::ptr::null;

#[derive(Clone, Copy, Default)]
pub struct Traffic<'a> {
    /// For each row, memory that will be read soon. The pass asks for it as it goes, so that the two overlap.
    ahead: &'a [&'a [u8]],
    /// The part of each to ask for, as its first byte and its length.
    part: (usize, usize),
    /// Whether results are too large to stay in cache, and should go past it.
    pub(crate) streams: bool,
}

impl<'a> Traffic<'a> {
    /// The rows `ahead` are equally long, and may be fewer than the pass has.
    pub fn new(ahead: &'a [&'a [u8]], streams: bool) -> Self {
        Self { ahead, part: (0, ahead.first().map_or(0, |row| row.len())), streams }
    }

    /// What one of `passes` should ask for.
    #[inline(always)]
    pub fn share(self, pass: usize, passes: usize) -> Self {
        let length = self.part.1 / passes;
        Self { part: (self.part.0 + pass * length, length), ..self }
    }

    /// Spreads the asking over passes of `width` elements.
    #[inline(always)]
    pub(crate) fn paced(self, width: usize) -> Paced<'a> {
        Paced { ahead: self.ahead, first: self.part.0, pace: (self.part.1 * PACE_UNIT).checked_div(width).unwrap_or(0) }
    }
}

const PACE_UNIT: usize = 64;

#[derive(Clone, Copy)]
pub(crate) struct Paced<'a> {
    ahead: &'a [&'a [u8]],
    first: usize,
    /// Bytes for every `PACE_UNIT` elements.
    pace: usize,
}

/// What to ask for during some columns of one row.
pub(crate) struct Fetch {
    /// The next line to ask for.
    line: *const u8,
    /// How far the asking should have got.
    due: *const u8,
    pace: usize,
}

impl Paced<'_> {
    #[inline(always)]
    pub fn of(self, row: usize, first_column: usize) -> Fetch {
        let (start, pace) = self.ahead.get(row).map_or((null(), 0), |bytes| (bytes.as_ptr(), self.pace));
        let line = start.wrapping_add(self.first + first_column * pace / PACE_UNIT);
        Fetch { line, due: line, pace }
    }
}

impl Fetch {
    /// For each span of the pass, in order.
    #[inline(always)]
    pub fn during<S: Simd, const N: usize>(&mut self, simd: S, _: Span<S, N>) {
        self.due = self.due.wrapping_add(N * S::LANES * self.pace / PACE_UNIT);
        while self.line < self.due {
            simd.prefetch(self.line);
            self.line = self.line.wrapping_add(64);
        }
    }
}
