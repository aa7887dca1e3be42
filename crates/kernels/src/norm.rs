//! The body of the per-token kernels: add up to three rows, then normalise, gate or keep the sum.
//! [`crate::quantize`] and [`crate::codes`] have the endings that turn the result into codes.
//!
//! Each pass goes over a group of tokens before the next starts. They then share one reduction, one square root and
//! one reading of the weights.
//!
//! ```
//! use bytemuck::{cast_slice, cast_slice_mut};
//! use qfuse_kernels::norm::{Branch, Norm};
//! use qfuse_kernels::quantize::{self, Peaks};
//! use qfuse_kernels::{Isa, Matrix, MatrixMut, Traffic};
//! use qfuse_scalar::{DType, NormKind, f16};
//!
//! // Residual RMSNorm of an f16 token to int8, keeping the sum.
//! let (isa, x, residual) = (Isa::best(), [1.0, -3.0].map(f16::from_f32), [2.0, -1.0].map(f16::from_f32));
//! let norm = Norm { kind: NormKind::Rms, epsilon: 1e-5, terms: DType::F16, rounding: DType::F16 };
//! let (mut sum, mut y, mut codes, mut scale) = ([f16::ZERO; 2], [0.0; 2], [0; 2], [0.0]);
//! let kept = MatrixMut::new(cast_slice_mut(&mut sum), 1, 4);
//! let branch = Branch::new(MatrixMut::new(&mut y, 1, 2));
//! norm.apply(isa, &[&[cast_slice(&x)], &[cast_slice(&residual)]], Some(kept), &mut [branch], Traffic::default());
//! let coded = (MatrixMut::new(&mut codes, 1, 2), MatrixMut::new(&mut scale, 1, 1));
//! quantize::symmetric(isa, Matrix::new(&y, 1, 2), Peaks::AfterSmoothing(None), coded, Traffic::default());
//! assert_eq!((sum.map(f16::to_f32), codes.map(|code| code as i8)), ([3.0, -4.0], [95, -127]));
//! assert_eq!(scale, [-y[1] / 127.0]);
//! ```

use crate::group::{MOST_ROWS, Partials};
use crate::softmax::softmax_with;
use crate::traffic::Fetch;
use crate::{Isa, MatrixMut, Traffic};
use bytemuck::{cast_slice, cast_slice_mut};
use qfuse_scalar::{DType, NormKind};
use qfuse_simd::{Simd, Span, Storage, Streams, Vector, dispatch, outline, sweep, with_storage};

/// The last pass takes this many columns of every row at a time, so that their weights stay in the first-level cache.
const MOST_COLUMNS: usize = 512;

#[derive(Clone, Copy)]
pub struct Norm {
    pub kind: NormKind,
    pub epsilon: f32,
    /// The type of the terms and of their sum.
    pub terms: DType,
    /// The type that the result of a norm is rounded to, though it is stored as f32. A gate keeps that of its terms.
    pub rounding: DType,
}

/// One result of a norm or a gate. A norm may have two, which share their sum, mean and variance.
pub struct Branch<'a> {
    pub weight: Option<&'a [f32]>,
    pub shift: Option<&'a [f32]>,
    /// Takes the result in the type that it is rounded to, as bytes.
    pub rounded: Option<MatrixMut<'a, u8>>,
    /// Multiplies the result on its way to `out`.
    pub smoothing: Option<&'a [f32]>,
    pub out: MatrixMut<'a, f32>,
    /// Takes the largest magnitude in each row of `out`, or NaN.
    pub peaks: Option<&'a mut [f32]>,
}

impl<'a> Branch<'a> {
    pub fn new(out: MatrixMut<'a, f32>) -> Self {
        Self { weight: None, shift: None, rounded: None, smoothing: None, out, peaks: None }
    }

    #[inline(always)]
    fn finisher<'b, T: Storage>(&'b mut self, row: usize, first: usize, count: usize) -> Finisher<'b, T> {
        let cut = |values: Option<&'a [f32]>| values.map(|values| &values[first..][..count]);
        Finisher {
            weight: cut(self.weight),
            shift: cut(self.shift),
            smoothing: cut(self.smoothing),
            rounded: self.rounded.as_mut().map(|rounded| &mut cast_slice_mut(rounded.row(row))[first..][..count]),
            out: &mut self.out.row(row)[first..][..count],
        }
    }
}

/// Some columns of one row of a branch.
struct Finisher<'a, T> {
    weight: Option<&'a [f32]>,
    shift: Option<&'a [f32]>,
    rounded: Option<&'a mut [T]>,
    smoothing: Option<&'a [f32]>,
    out: &'a mut [f32],
}

impl<T: Storage> Finisher<'_, T> {
    #[inline(always)]
    fn scaled<S: Simd, const N: usize>(&self, at: Span<S, N>, unit: Vector<S, N>) -> Vector<S, N> {
        match (self.weight, self.shift) {
            (Some(weight), Some(shift)) => unit.mul_add(at.load(weight), at.load(shift)),
            (Some(weight), None) => unit * at.load(weight),
            (None, Some(shift)) => unit + at.load(shift),
            (None, None) => unit,
        }
    }

    /// Lanes past the end of the row must be zero.
    #[inline(always)]
    fn store<S: Simd, const N: usize>(
        &mut self,
        at: Span<S, N>,
        result: Vector<S, N>,
        peak: &mut Vector<S>,
        streams: &Streams<S>,
    ) {
        if let Some(rounded) = &mut self.rounded {
            // SAFETY: the kernel writes this row once and never reads it.
            T::store(unsafe { at.through(streams) }, rounded, result);
        }
        self.store_rounded(at, T::round(result), peak);
    }

    #[inline(always)]
    fn store_rounded<S: Simd, const N: usize>(
        &mut self,
        at: Span<S, N>,
        mut result: Vector<S, N>,
        peak: &mut Vector<S>,
    ) {
        if let Some(smoothing) = self.smoothing {
            result = result * at.load(smoothing);
        }
        at.store(self.out, result);
        result.abs().int_max_into(peak);
    }
}

impl Norm {
    /// Adds one to three `terms` in order, rounding after each, and stores that in `sum` if it is wanted. Each term is
    /// the bytes of up to [`MOST_ROWS`] rows. For [`NormKind::SiluMul`] there is one, twice as wide as the result.
    /// A softmax uses only the first branch's `out`, and so does a plain sum whose peaks are not wanted.
    pub fn apply(
        &self,
        isa: Isa,
        terms: &[&[&[u8]]],
        mut sum: Option<MatrixMut<u8>>,
        branches: &mut [Branch],
        traffic: Traffic,
    ) {
        let (rows, branch_count) = (terms[0].len(), branches.len());
        assert!(rows <= MOST_ROWS && branch_count <= 2 && branches.iter().all(|branch| branch.out.rows() == rows));
        dispatch!(isa, |simd| {
            let streams = Streams::new(simd, traffic.streams);
            let is_copy = self.kind == NormKind::Identity && terms.len() == 1 && sum.is_none();
            let is_bare =
                matches!(branches[0], Branch { weight: None, shift: None, rounded: None, peaks: Some(_), .. });
            if self.kind == NormKind::SiluMul || is_copy && is_bare && [self.terms, DType::F32].contains(&self.rounding)
            {
                let branch = &mut branches[0];
                return with_storage!(self.terms, |T| outline!(
                    simd,
                    gate_or_copy::<_, T>(simd, terms[0], !is_copy, branch, traffic, &streams)
                ));
            }
            let (out, mut moments) = (&mut branches[0].out, [Partials::new(simd, 0f32); 2]);
            let [adding, traffic] = traffic.split(1, 1 + branch_count);
            with_storage!(self.terms, |T| outline!(simd, {
                let fetch = &mut adding.over(rows * out.columns());
                for row in 0..rows {
                    let (sum, out) = (sum.as_mut().map(|sum| cast_slice_mut(sum.row(row))), out.row(row));
                    [moments[0][row], moments[1][row]] = match *terms {
                        [a] => add_terms::<_, T, 1>(simd, [a[row]], sum, out, fetch, &streams),
                        [a, b] => add_terms::<_, T, 2>(simd, [a[row], b[row]], sum, out, fetch, &streams),
                        [a, b, c] => add_terms::<_, T, 3>(simd, [a[row], b[row], c[row]], sum, out, fetch, &streams),
                        _ => panic!("a norm takes one to three terms"),
                    };
                }
            }));
            let statistics = match self.kind {
                NormKind::Softmax => {
                    for row in 0..rows {
                        softmax_with(simd, out.row(row));
                    }
                    return;
                }
                NormKind::Layer | NormKind::Rms => self.statistics(simd, &moments, out),
                _ if branches[0].peaks.is_some() => [[0.0; _], [1.0; _]],
                _ => return,
            };
            with_storage!(self.rounding, |T| outline!(
                simd,
                normalise::<_, T>(simd, &statistics, branches, traffic, &streams)
            ));
        })
    }

    /// Each row's mean and the inverse of its deviation, from the partial sums of its values and of their squares.
    #[inline(always)]
    fn statistics<S: Simd>(
        &self,
        simd: S,
        moments: &[Partials<S>; 2],
        sums: &mut MatrixMut<f32>,
    ) -> [[f32; MOST_ROWS]; 2] {
        let (rows, width) = (sums.rows(), sums.columns() as f32);
        let means = if self.kind == NormKind::Layer { moments[0].sums(rows).map(|sum| sum / width) } else { [0.0; _] };
        let mut variances = moments[1].sums(rows);
        for (variance, mean) in variances.iter_mut().zip(means) {
            *variance = *variance / width - mean * mean;
        }
        for row in 0..rows {
            // That difference loses at most one bit where the mean is small. Other rows are summed again, centred.
            let mean = means[row];
            if mean != 0.0 && !(mean * mean..f32::INFINITY).contains(&variances[row]) {
                let (values, mut squares) = (&*sums.row(row), Vector::splat(simd, 0f32));
                sweep!(simd, values.len(), |at| {
                    let centred = at.load_or(values, mean) - mean;
                    (centred * centred).add_into(&mut squares);
                });
                variances[row] = squares.sum_across().first::<f32>() / width;
            }
        }
        for variance in &mut variances {
            *variance = (*variance + self.epsilon).sqrt().recip();
        }
        [means, variances]
    }
}

/// Stores the element-wise sum, and gives partial totals of it and of its squares.
#[inline(always)]
fn add_terms<S: Simd, T: Storage, const TERMS: usize>(
    simd: S,
    terms: [&[u8]; TERMS],
    kept: Option<&mut [T]>,
    out: &mut [f32],
    fetch: &mut Fetch,
    streams: &Streams<S>,
) -> [Vector<S>; 2] {
    let (mut rows, mut kept) = ([&[][..]; TERMS], kept.map(|kept| &mut kept[..out.len()]));
    for (row, bytes) in rows.iter_mut().zip(terms) {
        *row = &cast_slice::<u8, T>(bytes)[..out.len()];
    }
    let [mut total, mut squares] = [Vector::splat(simd, 0f32); 2];
    sweep!(simd, out.len(), |at| {
        fetch.during(simd, at);
        let [mut sum, mut unrounded] = [T::load(at, rows[0]); 2];
        for term in &rows[1..] {
            unrounded = sum + T::load(at, term);
            sum = T::round(unrounded);
        }
        if let Some(kept) = &mut kept {
            // SAFETY: the kernel writes this row once and never reads it.
            T::store(unsafe { at.through(streams) }, kept, unrounded);
        }
        at.store(out, sum);
        sum.add_into(&mut total);
        sum.add_squares_into(&mut squares);
    });
    [total, squares]
}

/// The sums are in the first branch's rows.
#[inline(always)]
fn normalise<S: Simd, T: Storage>(
    simd: S,
    [means, inverses]: &[[f32; MOST_ROWS]; 2],
    branches: &mut [Branch],
    traffic: Traffic,
    streams: &Streams<S>,
) {
    let (rows, width) = (branches[0].out.rows(), branches[0].out.columns());
    let (mut peaks, mut fetch) = ([Partials::new(simd, 0f32); 2], traffic.over(rows * width));
    let (first, second) = branches.split_at_mut(1);
    for start in (0..width).step_by(MOST_COLUMNS) {
        let count = MOST_COLUMNS.min(width - start);
        for row in 0..rows {
            let mut first = first[0].finisher::<T>(row, start, count);
            let (mean, inverse, mut own) = (means[row], inverses[row], [peaks[0][row], peaks[1][row]]);
            macro_rules! pass {
                ($($finisher:ident $index:literal),*) => {
                    sweep!(simd, count, |at| {
                        fetch.during(simd, at);
                        let unit = (at.load_or(first.out, mean) - mean) * inverse;
                        $($finisher.store(at, $finisher.scaled(at, unit), &mut own[$index], streams);)*
                    })
                };
            }
            if let [second] = second {
                let mut second = second.finisher::<T>(row, start, count);
                pass!(first 0, second 1);
            } else {
                pass!(first 0);
            }
            [peaks[0][row], peaks[1][row]] = own;
        }
    }
    for (branch, peaks) in branches.iter_mut().zip(&peaks) {
        report(branch, peaks);
    }
}

#[inline(always)]
fn report<S: Simd>(branch: &mut Branch, peaks: &Partials<S>) {
    if let Some(wanted) = &mut branch.peaks {
        let rows = branch.out.rows();
        wanted[..rows].copy_from_slice(&peaks.int_maxima(rows)[..rows]);
    }
}

#[inline(always)]
fn gate_or_copy<S: Simd, T: Storage>(
    simd: S,
    rows: &[&[u8]],
    is_gate: bool,
    branch: &mut Branch,
    traffic: Traffic,
    streams: &Streams<S>,
) {
    let (width, mut peaks) = (branch.out.columns(), Partials::new(simd, 0f32));
    let mut fetch = traffic.over(rows.len() * width * if is_gate { 2 } else { 1 });
    for (row, bytes) in rows.iter().enumerate() {
        let (first, second) = cast_slice::<u8, T>(bytes).split_at(width);
        let mut peak = peaks[row];
        if is_gate {
            // As one chain, the steps are too many for the processor to overlap those of neighbouring values.
            for start in (0..width).step_by(MOST_COLUMNS) {
                let count = MOST_COLUMNS.min(width - start);
                let (first, second) = (&first[start..][..count], &second[start..][..count]);
                let mut finisher = branch.finisher::<T>(row, start, count);
                sweep!(simd, first.len(), |at| {
                    fetch.during(simd, at);
                    at.store(finisher.out, T::load(at, first).logistic_divisor());
                });
                sweep!(simd, first.len(), |at| {
                    fetch.during(simd, at);
                    let gate = T::round(T::load(at, first) / at.load_or(finisher.out, 1.0));
                    finisher.store(at, gate * T::load(at, second), &mut peak, streams);
                });
            }
        } else {
            let mut finisher = branch.finisher::<T>(row, 0, width);
            sweep!(simd, width, |at| {
                fetch.during(simd, at);
                finisher.store_rounded(at, T::load(at, first), &mut peak);
            });
        }
        peaks[row] = peak;
    }
    report(branch, &peaks);
}
