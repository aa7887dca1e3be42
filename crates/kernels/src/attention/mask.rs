use super::Head;
use crate::{Buffer, softmax::peak};
use qfuse_simd::{Simd, sweep};

/// What is added to the score of each query and key. A stride of 0 repeats it along that axis.
#[derive(Clone, Copy)]
pub struct Mask<'a> {
    pub values: &'a [f32],
    pub query_stride: usize,
    pub key_stride: usize,
}

impl Mask<'_> {
    #[inline(always)]
    pub(super) fn add_row(&self, query: usize, visible: &[usize], scores: &mut [f32]) {
        let row = &self.values[query * self.query_stride..];
        if self.key_stride == 1 && visible[visible.len() - 1] - visible[0] < visible.len() {
            scores.iter_mut().zip(&row[visible[0]..][..visible.len()]).for_each(|(score, mask)| *score += mask);
        } else {
            scores.iter_mut().zip(visible).for_each(|(score, key)| *score += row[key * self.key_stride]);
        }
    }
}

impl Head<'_> {
    /// Lists the keys that some query can see. There is always at least one.
    #[inline(always)]
    pub(super) fn find_visible_keys<S: Simd>(&self, simd: S, visible: &mut Vec<usize>, scratch: &mut Buffer) {
        let keys = self.values.rows;
        visible.clear();
        let Some(mask) = self.mask.filter(|mask| mask.key_stride == 1) else {
            return visible.extend(0..keys);
        };
        let gap = self.products.hiding_gap();
        let hidden = scratch.take::<u32>(keys);
        hidden.fill(1);
        for query in 0..if mask.query_stride == 0 { 1 } else { self.queries.rows } {
            let row = &mask.values[query * mask.query_stride..][..keys];
            let highest = peak(simd, row);
            sweep!(simd, keys, |at| {
                at.store(hidden, (at.load(row) - at.repeat(highest)).select_less(-gap, at.load(hidden), 0));
            });
        }
        visible.extend((0..keys).filter(|&key| hidden[key] == 0));
    }
}
