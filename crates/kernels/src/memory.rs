//! Work that only moves memory. A core is served faster by several streams at once than by one, since the processor
//! runs ahead in each page by itself.

use crate::{Isa, traffic::LINE_BYTES};
use qfuse_simd::{Simd, Span, Streams, dispatch, sweep};
use std::ops::Range;

const STREAMS: usize = 8;
const PAGE_BYTES: usize = 4096;
/// How far ahead in each stream a copy asks for its source, in floats.
const FLOATS_AHEAD: usize = 256;

/// Copies floats that will not be read soon past the caches, where the source then stays.
pub fn copy_past_caches(isa: Isa, source: &[f32], target: &mut [f32]) {
    dispatch!(isa, |simd| copy_with(simd, source, target))
}

#[inline(always)]
fn copy_with<S: Simd>(simd: S, source: &[f32], target: &mut [f32]) {
    let (turn, line) = (4 * S::LANES, LINE_BYTES / 4);
    let unaligned = target.as_ptr().align_offset(LINE_BYTES).min(target.len());
    target[..unaligned].copy_from_slice(&source[..unaligned]);
    let (source, target) = (&source[unaligned..], &mut target[unaligned..]);
    let (length, streams) = (target.len() / (STREAMS * turn) * turn, Streams::new(simd, true));
    for offset in (0..length).step_by(turn) {
        for start in (0..STREAMS).map(|stream| stream * length + offset) {
            for ahead in (FLOATS_AHEAD..FLOATS_AHEAD + turn).step_by(line) {
                simd.prefetch(source.as_ptr().wrapping_add(start + ahead).cast());
            }
            let at = Span::<S, 4>::new(simd, start, S::LANES);
            // SAFETY: each float is written once and never read here.
            unsafe { at.through(&streams) }.store(target, at.load(source));
        }
    }
    let (source, target) = (&source[STREAMS * length..], &mut target[STREAMS * length..]);
    // SAFETY: as above.
    sweep!(simd, target.len(), |at| unsafe { at.through(&streams) }.store(target, at.load(source)));
}

/// Memory for a thread to bring into its cache while it has nothing else to do. It holds only addresses, which are
/// never read, so it may outlive the memory.
#[derive(Clone, Default)]
pub struct Errand {
    isa: Option<Isa>,
    addresses: Range<usize>,
    turns: usize,
}

impl Errand {
    pub fn new<T>(isa: Isa, values: &[T]) -> Self {
        let Range { start, end } = values.as_ptr_range();
        Self { isa: Some(isa), addresses: start.addr()..end.addr(), turns: 0 }
    }

    /// Up to `most` bytes from the start of one of some equal parts.
    pub fn part(&self, index: usize, parts: usize, most: usize) -> Self {
        let length = self.addresses.len() / parts;
        let start = self.addresses.start + index * length;
        Self { addresses: start..start + length.min(most), turns: 0, ..*self }
    }

    /// Asks for a line in each of the next few pages. False when nothing is left.
    pub fn turn(&mut self) -> bool {
        let (block, line) = (self.turns / (PAGE_BYTES / LINE_BYTES), self.turns % (PAGE_BYTES / LINE_BYTES));
        let first = self.addresses.start + block * STREAMS * PAGE_BYTES + line * LINE_BYTES;
        let Some(isa) = self.isa.filter(|_| first < self.addresses.end) else { return false };
        let lines = (first..self.addresses.end).step_by(PAGE_BYTES).take(STREAMS);
        dispatch!(isa, |simd| lines.for_each(|address| simd.prefetch(std::ptr::without_provenance(address))));
        self.turns += 1;
        true
    }
}
