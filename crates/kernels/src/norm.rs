//! LayerNorm and RMSNorm of a sum of rows.

use crate::Isa;
use qfuse_scalar::NormKind;
use qfuse_simd::{Simd, Vector, dispatch, sweep};

#[derive(Clone, Copy)]
pub struct Norm<'a> {
    pub kind: NormKind,
    pub epsilon: f32,
    pub weight: Option<&'a [f32]>,
    pub shift: Option<&'a [f32]>,
}

impl Norm<'_> {
    /// Adds one to three `terms` in order, copies the sum to `sum` if that is wanted, and normalises it into `out`.
    pub fn apply(&self, isa: Isa, terms: &[&[f32]], sum: Option<&mut [f32]>, out: &mut [f32]) {
        dispatch!(isa, |simd| {
            let total = match *terms {
                [a] => add_terms(simd, [a], out),
                [a, b] => add_terms(simd, [a, b], out),
                [a, b, c] => add_terms(simd, [a, b, c], out),
                _ => panic!("a norm takes one to three terms"),
            };
            if let Some(sum) = sum {
                sum.copy_from_slice(out);
            }
            self.normalise(simd, total, out);
        })
    }

    #[inline(always)]
    fn normalise<S: Simd>(&self, simd: S, total: Vector<S>, row: &mut [f32]) {
        let width = row.len() as f32;
        let mean = match self.kind {
            NormKind::Layer => total.sum_across().first::<f32>() / width,
            NormKind::Rms => 0.0,
        };
        // From centred values, since mean(x²) - mean(x)² cancels badly.
        let mut squares = Vector::splat(simd, 0f32);
        sweep!(simd, row.len(), |at| {
            let centred = at.load_or(row, mean) - mean;
            (centred * centred).add_into(&mut squares);
        });
        let inverse = (squares.sum_across() / width + self.epsilon).sqrt().under(1.0);
        sweep!(simd, row.len(), |at| {
            let unit = (at.load(row) - mean) * at.repeat(inverse);
            let value = match (self.weight, self.shift) {
                (Some(weight), Some(shift)) => unit.mul_add(at.load(weight), at.load(shift)),
                (Some(weight), None) => unit * at.load(weight),
                (None, Some(shift)) => unit + at.load(shift),
                (None, None) => unit,
            };
            at.store(row, value);
        });
    }
}

/// Stores the element-wise sum, and gives partial totals of it.
#[inline(always)]
fn add_terms<S: Simd, const TERMS: usize>(simd: S, terms: [&[f32]; TERMS], out: &mut [f32]) -> Vector<S> {
    let mut total = Vector::splat(simd, 0f32);
    sweep!(simd, out.len(), |at| {
        let mut sum = at.load(terms[0]);
        for term in &terms[1..] {
            sum = sum + at.load(term);
        }
        at.store(out, sum);
        sum.add_into(&mut total);
    });
    total
}
