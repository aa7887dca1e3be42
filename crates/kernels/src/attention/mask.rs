//! Finds from a mask's values which keys need no work. That covers padding, causal and windowed masks alike,
//! however the model computes them.

use super::{Plane, tiled::Tiled};
use crate::{Buffer, softmax::peak};
use qfuse_simd::{Simd, sweep};
use std::ops::Range;

impl Plane<'_> {
    /// Adds this mask's row for a query to the scores of the `visible` keys.
    #[inline(always)]
    pub(super) fn add_row(&self, query: usize, visible: &[usize], scores: &mut [f32]) {
        let row = &self.values[query * self.row_stride..];
        if self.column_stride == 1 && visible[visible.len() - 1] - visible[0] < visible.len() {
            scores.iter_mut().zip(&row[visible[0]..][..visible.len()]).for_each(|(score, mask)| *score += mask);
        } else {
            scores.iter_mut().zip(visible).for_each(|(score, key)| *score += row[key * self.column_stride]);
        }
    }
}

#[derive(Default)]
pub(super) struct Visibility {
    /// The keys that some query can see. There is always at least one.
    pub keys: Vec<usize>,
    /// For each query, the last key that it sees. Empty if the mask is the same for all.
    last_seen: Vec<usize>,
    /// For each query, a number of first keys whose scores the mask leaves as they are. Empty likewise.
    untouched: Vec<usize>,
    hidden: Buffer,
}

impl Visibility {
    #[inline(always)]
    pub fn find<S: Simd>(&mut self, simd: S, head: &Tiled, may_drop_keys: bool) {
        if head.repeats_mask {
            return;
        }
        let (keys, gap) = (head.values.rows, head.hiding_gap);
        self.keys.clear();
        self.last_seen.clear();
        self.untouched.clear();
        let Some(mask) = head.mask.filter(|mask| mask.column_stride == 1) else {
            return self.keys.extend(0..keys);
        };
        let hidden = self.hidden.take::<u32>(keys);
        hidden.fill(may_drop_keys.into());
        for query in 0..if mask.row_stride == 0 { 1 } else { head.queries.rows } {
            let row = &mask.values[query * mask.row_stride..][..keys];
            let highest = peak(simd, row);
            sweep!(simd, keys, |at| {
                at.store(hidden, (at.load(row) - at.repeat(highest)).select_less(-gap, at.load(hidden), 0));
            });
            if mask.row_stride != 0 {
                let highest = highest.first::<f32>();
                let all_hidden = |chunk: &[f32]| chunk.iter().fold(true, |all, value| all & (value - highest < -gap));
                self.last_seen
                    .push((keys - 16 * row.rchunks_exact(16).take_while(|chunk| all_hidden(chunk)).count()).max(1) - 1);
                let all_zero = |chunk: &&[f32]| chunk.iter().fold(true, |all, &value| all & (value == 0.0));
                self.untouched.push(16 * row.chunks_exact(16).take_while(all_zero).count());
            }
        }
        self.keys.extend((0..keys).filter(|&key| hidden[key] == 0));
    }

    /// How many of the first visible keys the mask leaves alone for all these queries.
    #[inline(always)]
    pub fn untouched(&self, queries: Range<usize>) -> usize {
        let fewest = self.untouched.get(queries).and_then(|counts| counts.iter().min());
        fewest.map_or(0, |count| self.keys.partition_point(|key| key < count))
    }

    /// How many of the visible keys it takes to cover all that these queries see.
    #[inline(always)]
    pub fn reach(&self, queries: Range<usize>) -> usize {
        match self.last_seen.get(queries).and_then(|last| last.iter().max()) {
            Some(last) => self.keys.partition_point(|key| key <= last),
            None => self.keys.len(),
        }
    }
}
