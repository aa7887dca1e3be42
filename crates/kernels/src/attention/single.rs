//! One query, as in decoding. Packing would cost more than the products, so keys and values are read where they lie.

use super::tiled::{Scratch, Tiled};
use crate::group::{MOST_ROWS, Partials};
use crate::softmax::{exponentiate, peak};
use crate::{Isa, Matrix};
use qfuse_simd::{Simd, Vector, sweep};

#[inline(always)]
fn row_of<'a>(past: Option<Matrix<'a, f32>>, present: Matrix<'a, f32>, token: usize) -> &'a [f32] {
    match past {
        Some(past) if token < past.rows => past.row(token),
        _ => present.row(token),
    }
}

impl Tiled<'_> {
    #[inline(always)]
    pub(super) fn single_query<S: Simd>(&self, simd: S, isa: Isa, out: &mut [f32], scratch: &mut Scratch) {
        scratch.visibility.find(simd, self, true);
        let (query, visible) = (self.queries.row(0), &scratch.visibility.keys[..]);
        let scores = scratch.scores.take::<f32>(visible.len());
        let mut totals = Partials::new(simd, 0.0);
        for (scores, keys) in scores.chunks_mut(MOST_ROWS).zip(visible.chunks(MOST_ROWS)) {
            for (index, &key) in keys.iter().enumerate() {
                let (key, mut total) =
                    (&row_of(self.pasts[0], self.keys, key)[..query.len()], Vector::splat(simd, 0f32));
                sweep!(simd, query.len(), |at| (at.load(query) * at.load(key)).add_into(&mut total));
                totals[index] = total;
            }
            let sums = totals.sums(keys.len());
            sweep!(simd, scores.len(), |at| at.store(scores, at.load(&sums) * self.scale));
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
                sum = at.load(row_of(self.pasts[1], self.values, key)).mul_add(weight, sum);
            }
            at.store(out, sum / total);
        });
    }
}
