//! The body of the per-token kernels: add up to three rows, then normalise, gate or keep the sum.
//! [`crate::quantize`] and [`crate::codes`] have the endings that turn the result into codes.
//!
//! ```
//! use qfuse_kernels::norm::{Branch, Norm};
//! use qfuse_kernels::{Ahead, Isa, quantize};
//! use qfuse_scalar::{DType, NormKind, f16};
//!
//! // Residual RMSNorm of an f16 token to int8, keeping the sum.
//! let (isa, x, residual) = (Isa::best(), [1.0, -3.0].map(f16::from_f32), [2.0, -1.0].map(f16::from_f32));
//! let norm = Norm { kind: NormKind::Rms, epsilon: 1e-5, rounding: DType::F16, ahead: Ahead::default() };
//! let (mut sum, mut y, mut codes) = ([f16::ZERO; 2], [0.0; 2], [0; 2]);
//! norm.apply(isa, &[&x, &residual], Some(&mut sum), Branch { weight: None, shift: None, out: &mut y }, None);
//! let scale = quantize::symmetric(isa, &y, None, &mut codes, Ahead::default());
//! assert_eq!((sum.map(f16::to_f32), codes.map(|code| code as i8)), ([3.0, -4.0], [95, -127]));
//! assert_eq!(scale, -y[1] / 127.0);
//! ```

use crate::softmax::{peak, softmax_with};
use crate::{Ahead, Isa};
use bytemuck::{cast_slice, cast_slice_mut};
use qfuse_scalar::{DType, NormKind};
use qfuse_simd::{Simd, Span, Storage, Vector, dispatch, outline, sweep, with_storage};

#[derive(Clone, Copy)]
pub struct Norm<'a> {
    pub kind: NormKind,
    pub epsilon: f32,
    /// The type that the result is rounded to, though it is stored as f32.
    pub rounding: DType,
    pub ahead: Ahead<'a>,
}

/// One result of a norm. Two branches share their sum, mean and variance.
pub struct Branch<'a> {
    pub weight: Option<&'a [f32]>,
    pub shift: Option<&'a [f32]>,
    pub out: &'a mut [f32],
}

impl Norm<'_> {
    /// Adds one to three `terms` in order, rounding to `T` after each, and stores that in `sum` if it is wanted.
    /// For [`NormKind::SiluMul`] there is one term, twice as long as the result.
    pub fn apply<T: Storage>(
        &self,
        isa: Isa,
        terms: &[&[T]],
        sum: Option<&mut [T]>,
        first: Branch,
        second: Option<Branch>,
    ) {
        let mut bytes: [&[u8]; 3] = [&[]; 3];
        bytes.iter_mut().zip(terms).for_each(|(bytes, term)| *bytes = cast_slice(term));
        self.apply_to_bytes(isa, T::DTYPE, &bytes[..terms.len()], sum.map(cast_slice_mut), first, second);
    }

    /// [`Self::apply`] for a type that is known only at run time.
    pub fn apply_to_bytes(
        &self,
        isa: Isa,
        dtype: DType,
        terms: &[&[u8]],
        sum: Option<&mut [u8]>,
        first: Branch,
        second: Option<Branch>,
    ) {
        dispatch!(isa, |simd| {
            if self.kind == NormKind::SiluMul {
                return with_storage!(dtype, |T| outline!(simd, gate::<_, T>(simd, cast_slice(terms[0]), first.out)));
            }
            let total = with_storage!(dtype, |T| match *terms {
                [a] => add_terms::<_, T, 1>(simd, [a], sum, first.out),
                [a, b] => add_terms::<_, T, 2>(simd, [a, b], sum, first.out),
                [a, b, c] => add_terms::<_, T, 3>(simd, [a, b, c], sum, first.out),
                _ => panic!("a norm takes one to three terms"),
            });
            match self.kind {
                NormKind::Softmax => softmax_with(simd, first.out, peak(simd, first.out)),
                NormKind::Layer | NormKind::Rms => self.normalise(simd, total, first, second),
                NormKind::Identity | NormKind::SiluMul => {}
            }
        })
    }

    /// The sum is in the first branch's row.
    #[inline(always)]
    fn normalise<S: Simd>(&self, simd: S, total: Vector<S>, first: Branch, second: Option<Branch>) {
        let (row, width) = (&*first.out, first.out.len() as f32);
        let mean = if self.kind == NormKind::Layer { total.sum_across().first::<f32>() / width } else { 0.0 };
        // From centred values, since mean(x²) - mean(x)² cancels badly.
        let mut squares = Vector::splat(simd, 0f32);
        sweep!(simd, row.len(), |at| {
            let centred = at.load_or(row, mean) - mean;
            (centred * centred).add_into(&mut squares);
        });
        let inverse = (squares.sum_across() / width + self.epsilon).sqrt().under(1.0);
        let (Branch { weight, shift, out }, mut second) = (first, second);
        with_storage!(self.rounding, |T| sweep!(simd, out.len(), |at| {
            self.ahead.fetch(at);
            let unit = (at.load(out) - mean) * at.repeat(inverse);
            at.store(out, <T as Storage>::round(scaled(at, unit, weight, shift)));
            if let Some(Branch { weight, shift, out }) = &mut second {
                at.store(out, <T as Storage>::round(scaled(at, unit, *weight, *shift)));
            }
        }));
    }
}

#[inline(always)]
fn scaled<S: Simd, const N: usize>(
    at: Span<S, N>,
    unit: Vector<S, N>,
    weight: Option<&[f32]>,
    shift: Option<&[f32]>,
) -> Vector<S, N> {
    match (weight, shift) {
        (Some(weight), Some(shift)) => unit.mul_add(at.load(weight), at.load(shift)),
        (Some(weight), None) => unit * at.load(weight),
        (None, Some(shift)) => unit + at.load(shift),
        (None, None) => unit,
    }
}

/// Stores the element-wise sum, and gives partial totals of it.
#[inline(always)]
fn add_terms<S: Simd, T: Storage, const TERMS: usize>(
    simd: S,
    terms: [&[u8]; TERMS],
    sum: Option<&mut [u8]>,
    out: &mut [f32],
) -> Vector<S> {
    let (terms, mut kept) = (terms.map(cast_slice::<u8, T>), sum.map(cast_slice_mut::<u8, T>));
    let mut total = Vector::splat(simd, 0f32);
    sweep!(simd, out.len(), |at| {
        let mut sum = T::load(at, terms[0]);
        for term in &terms[1..] {
            sum = T::round(sum + T::load(at, term));
        }
        if let Some(kept) = &mut kept {
            at.prefetch(kept.as_ptr_range().end.cast(), size_of::<T>());
            T::store(at, kept, sum);
        }
        at.store(out, sum);
        sum.add_into(&mut total);
    });
    total
}

#[inline(always)]
fn gate<S: Simd, T: Storage>(simd: S, row: &[T], out: &mut [f32]) {
    let (gates, values) = row.split_at(out.len());
    sweep!(simd, out.len(), |at| {
        at.prefetch(row.as_ptr_range().end.cast(), size_of::<T>());
        at.store(out, T::round(T::round(T::load(at, gates).silu()) * T::load(at, values)));
    });
}
