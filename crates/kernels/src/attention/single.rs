//! One token, as in decoding. Packing would cost more than the products, so keys and values are read where they lie.
//! Heads that share them go through a few keys at a time together, so that each is fetched once.

use super::tiled::{Scratch, Tiled};
use crate::group::{MOST_ROWS, Partials};
use crate::softmax::{exponentiate, peak};
use crate::{Isa, Matrix, MatrixMut};
use qfuse_simd::{Simd, Vector, sweep};

/// The rows of up to [`MOST_ROWS`] tokens.
#[inline(always)]
fn rows_of<'a>(past: Option<Matrix<'a, f32>>, present: Matrix<'a, f32>, tokens: &[usize]) -> [&'a [f32]; MOST_ROWS] {
    let mut rows = [&[][..]; MOST_ROWS];
    for (row, &token) in rows.iter_mut().zip(tokens) {
        *row = past.filter(|past| token < past.rows).unwrap_or(present).row(token);
    }
    rows
}

impl Tiled<'_> {
    /// Each query is a head of the token.
    #[inline(always)]
    pub(super) fn single_token<S: Simd>(&self, simd: S, isa: Isa, mut out: MatrixMut<f32>, scratch: &mut Scratch) {
        scratch.visibility.find(simd, self, true);
        let (heads, visible) = (self.queries.rows, &scratch.visibility.keys[..]);
        let stride = visible.len().next_multiple_of(MOST_ROWS);
        let (scores, totals) = scratch.scores.take::<f32>(heads * (stride + 1)).split_at_mut(heads * stride);
        let mut partials = Partials::new(simd, 0.0);
        for (first, tokens) in (0..).step_by(MOST_ROWS).zip(visible.chunks(MOST_ROWS)) {
            let keys = &rows_of(self.pasts[0], self.keys, tokens)[..tokens.len()];
            for head in 0..heads {
                let (query, scores) = (self.queries.row(head), &mut scores[head * stride + first..]);
                for (index, key) in keys.iter().enumerate() {
                    let (key, mut total) = (&key[..query.len()], Vector::splat(simd, 0f32));
                    sweep!(simd, query.len(), |at| (at.load(query) * at.load(key)).add_into(&mut total));
                    partials[index] = total;
                }
                let sums = partials.sums(keys.len());
                sweep!(simd, MOST_ROWS, |at| at.store(scores, at.load(&sums) * self.scale));
            }
        }
        for (head, total) in totals.iter_mut().enumerate() {
            let scores = &mut scores[head * stride..][..visible.len()];
            self.bend(isa, scores);
            if let Some(mask) = self.mask {
                mask.add_row(0, visible, scores);
            }
            *total = exponentiate(simd, scores, peak(simd, scores)).first();
            out.row(head).fill(0.0);
        }
        for (first, tokens) in (0..).step_by(MOST_ROWS).zip(visible.chunks(MOST_ROWS)) {
            let values = &rows_of(self.pasts[1], self.values, tokens)[..tokens.len()];
            for head in 0..heads {
                let (weights, out) = (&scores[head * stride + first..], out.row(head));
                sweep!(simd, out.len(), |at| {
                    let mut sum = at.load(out);
                    for (&weight, value) in weights.iter().zip(values) {
                        sum = at.load(value).mul_add(weight, sum);
                    }
                    at.store(out, sum);
                });
            }
        }
        for (head, &total) in totals.iter().enumerate() {
            let out = out.row(head);
            if total.is_nan() && self.zero_undefined_rows {
                out.fill(0.0);
            } else {
                sweep!(simd, out.len(), |at| at.store(out, at.load(out) / total));
            }
        }
    }
}
