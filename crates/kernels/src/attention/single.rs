//! One query, as in decoding. Packing would cost more than the products, so keys and values are read where they lie.

use super::tiled::{Scratch, Tiled};
use crate::Isa;
use crate::softmax::{exponentiate, peak};
use qfuse_simd::{Simd, Vector, sweep};

impl Tiled<'_> {
    #[inline(always)]
    pub(super) fn single_query<S: Simd>(&self, simd: S, isa: Isa, out: &mut [f32], scratch: &mut Scratch) {
        scratch.visibility.find(simd, self, true);
        let (query, visible) = (self.queries.row(0), &scratch.visibility.keys[..]);
        let scores = scratch.scores.take::<f32>(visible.len());
        for (score, &key) in scores.iter_mut().zip(visible) {
            let (key, mut total) = (self.keys.row(key), Vector::splat(simd, 0f32));
            sweep!(simd, query.len(), |at| (at.load(query) * at.load(key)).add_into(&mut total));
            *score = total.sum_across().first::<f32>() * self.scale;
        }
        self.bend(isa, scores);
        if let Some(mask) = self.mask {
            mask.add_row(0, visible, scores);
        }
        let total = exponentiate(simd, scores, peak(simd, scores)).first::<f32>();
        out.fill(0.0);
        if total.is_nan() && self.zero_undefined_rows {
            return;
        }
        sweep!(simd, out.len(), |at| {
            let mut sum = at.load(out);
            for (&weight, &key) in scores.iter().zip(visible) {
                sum = at.load(self.values.row(key)).mul_add(weight, sum);
            }
            at.store(out, sum / total);
        });
    }
}
