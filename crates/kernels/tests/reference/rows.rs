use crate::{LENGTHS, assert_close, floats, on_every_isa};
use bytemuck::{cast_slice, cast_slice_mut};
use itertools::{Itertools, iproduct};
use qfuse_kernels::elementwise::{Domain, coarse_unary, exact, sum};
use qfuse_kernels::group::MOST_ROWS;
use qfuse_kernels::norm::{Branch, Norm};
use qfuse_kernels::quantize::{self, Extent, Mixing, Peaks};
use qfuse_kernels::{Buffer, Isa, Matrix, MatrixMut, Traffic, codes, softmax::softmax};
use qfuse_scalar::{Affine, Binary, Code, DType, Element, NormKind, ROTATION_BLOCK, Unary, bf16, f16, with_element};
use qfuse_simd::Storage;

#[test]
fn functions_follow_their_definitions() {
    let specials = [
        0.0,
        -0.0,
        1e-20,
        0.5,
        1.5,
        2.5,
        -2.5,
        88.5,
        -88.5,
        -89.0,
        200.0,
        -200.0,
        1e30,
        -1e30,
        f32::INFINITY,
        f32::NAN,
    ];
    let inputs = (-3000..3000).map(|step| step as f32 / 251.0).chain(specials).collect_vec();
    on_every_isa(|isa, _| {
        for &op in Unary::ALL {
            let (mut fine, mut coarse) = (inputs.clone(), inputs.clone());
            f32::unary(isa, op, &mut fine);
            coarse_unary(isa, op, &mut coarse);
            let wanted = inputs.iter().map(|&x| exact(op, x.into())).collect_vec();
            assert_close(&fine, &wanted, 5e-7, (isa, op));
            assert_close(&coarse, &wanted, 3e-4, (isa, op));
        }
        for op in [Unary::Tanh, Unary::Erf] {
            let mut tiny = [1e-12];
            f32::unary(isa, op, &mut tiny);
            assert_close(&[tiny[0] * 1e12], &[exact(op, 1e-12) * 1e12], 5e-7, (isa, op));
        }
    });
}

#[test]
fn a_sigmoid_keeps_its_relative_accuracy_as_far_as_f32_reaches() {
    let inputs = (-8700..4000).map(|step| step as f32 / 100.0).collect_vec();
    on_every_isa(|isa, _| {
        let mut values = inputs.clone();
        f32::unary(isa, Unary::Sigmoid, &mut values);
        for (&x, got) in inputs.iter().zip(values) {
            assert_close(&[(f64::from(got) / exact(Unary::Sigmoid, x.into())) as f32], &[1.0], 5e-7, (isa, x));
        }
    });
}

#[test]
fn max_and_min_keep_nan_and_integer_division_truncates() {
    on_every_isa(|isa, _| {
        for op in [Binary::Max, Binary::Min] {
            let mut left = [f32::NAN, 1.0];
            f32::binary(isa, op, &mut left, &[1.0, f32::NAN]);
            assert!(left.iter().all(|value| value.is_nan()));
        }
        let mut left = [-7, 7];
        i64::binary(isa, Binary::Div, &mut left, &[2, -2]);
        assert_eq!(left, [-3, -3]);
    });
}

fn rounded<T: Element>(x: f64) -> f64 {
    T::from_f64(x).to_f64()
}

fn row_bytes<T: Element>(values: &[T], width: usize) -> Vec<&[u8]> {
    values.chunks(width).map(cast_slice).collect()
}

fn largest(row: &[f32]) -> f32 {
    row.iter().fold(0.0, |largest, value| value.abs().max(largest))
}

/// `ulp` is the relative step of `T`: a result may round the other way, but no further.
fn check_norms<T: Storage>(isa: Isa, random: &mut fastrand::Rng, ulp: f64) {
    for (width, count, kind) in iproduct!(LENGTHS.into_iter().chain([1088]), 1..=3, [NormKind::Layer, NormKind::Rms]) {
        let rows = random.usize(1..=MOST_ROWS);
        let (size, case) = (rows * width, (isa, rows, width, kind, T::DTYPE));
        let [weight, shift, smoothing] = [(); 3].map(|()| floats(random, width));
        // Every other row lies far from zero, where a variance from raw squares would cancel.
        let terms = [100.0, 0.0, 0.0].map(|offset| {
            let values = floats(random, size).into_iter().enumerate();
            values.map(|(at, x)| T::from_f32(x + offset * (at / width % 2) as f32)).collect_vec()
        });
        let (terms, mut aligned) = (&terms[..count], Buffer::default());
        let (sums, narrow) = aligned.take::<T>(2 * size).split_at_mut(size);
        let (mut first, mut second, mut peaks) = (vec![0.0; size], vec![0.0; size], [0.0; MOST_ROWS]);
        let full = Branch {
            weight: Some(&weight),
            shift: Some(&shift),
            rounded: Some(MatrixMut::new(cast_slice_mut(narrow), rows, width * size_of::<T>())),
            smoothing: Some(&smoothing),
            out: MatrixMut::new(&mut first, rows, width),
            peaks: Some(&mut peaks),
        };
        let bytes = terms.iter().map(|term| row_bytes(term, width)).collect_vec();
        Norm { kind, epsilon: 0.01, terms: T::DTYPE, rounding: T::DTYPE }.apply(
            isa,
            &bytes.iter().map(Vec::as_slice).collect_vec(),
            Some(MatrixMut::new(cast_slice_mut(sums), rows, width * size_of::<T>())),
            &mut [full, Branch::new(MatrixMut::new(&mut second, rows, width))],
            Traffic::new(&bytes[0], count > 1),
        );
        for (row, peak) in peaks[..rows].iter().enumerate() {
            let at = row * width..(row + 1) * width;
            let total = at.clone().map(|at| terms.iter().fold(0.0, |sum, term| rounded::<T>(sum + term[at].to_f64())));
            let total = total.collect_vec();
            assert_eq!(sums[at.clone()].iter().map(|sum| sum.to_f64()).collect_vec(), total);
            let mean = |values: &[f64]| values.iter().sum::<f64>() / width as f64;
            let centre = if kind == NormKind::Layer { mean(&total) } else { 0.0 };
            let deviation = (mean(&total.iter().map(|x| (x - centre).powi(2)).collect_vec()) + 0.01).sqrt();
            let unit = total.iter().map(|x| (x - centre) / deviation).collect_vec();
            let wanted = (0..width).map(|at| unit[at] * f64::from(weight[at]) + f64::from(shift[at]));
            let got = narrow[at.clone()].iter().map(|y| y.to_f32()).collect_vec();
            assert_close(&got, &wanted.collect_vec(), 1e-4 + ulp, case);
            assert_close(&second[at.clone()], &unit, 1e-4 + ulp, case);
            assert_eq!(first[at.clone()], got.iter().zip(&smoothing).map(|(y, factor)| y * factor).collect_vec());
            assert_eq!(*peak, largest(&first[at]), "{case:?}");
        }
    }
    for width in LENGTHS {
        let (x, mut out) = (floats(random, 6 * width).into_iter().map(T::from_f32).collect_vec(), vec![0.0; 3 * width]);
        let (norm, mut peaks) =
            (Norm { kind: NormKind::SiluMul, epsilon: 0.0, terms: T::DTYPE, rounding: T::DTYPE }, [0.0; 3]);
        let branch = Branch { peaks: Some(&mut peaks), ..Branch::new(MatrixMut::new(&mut out, 3, width)) };
        norm.apply(isa, &[&row_bytes(&x, 2 * width)], None, &mut [branch], Traffic::default());
        let wanted = iproduct!(x.chunks(2 * width), 0..width).map(|(row, at)| {
            rounded::<T>(rounded::<T>(exact(Unary::Silu, row[at].to_f64())) * row[width + at].to_f64())
        });
        assert_close(&out, &wanted.collect_vec(), 1e-6, (isa, width, T::DTYPE));
        assert!(out.chunks(width).map(largest).eq(peaks));

        let (x, smoothing) = (&x[..3 * width], floats(random, width));
        for rounding in [T::DTYPE, DType::F32] {
            let plain = Branch::new(MatrixMut::new(&mut out, 3, width));
            let branch = Branch { smoothing: Some(&smoothing), peaks: Some(&mut peaks), ..plain };
            let copy = Norm { kind: NormKind::Identity, rounding, ..norm };
            copy.apply(isa, &[&row_bytes(x, width)], None, &mut [branch], Traffic::default());
            assert_eq!(out, x.iter().zip(smoothing.iter().cycle()).map(|(x, m)| x.to_f32() * m).collect_vec());
            assert!(out.chunks(width).map(largest).eq(peaks));
        }
    }
}

#[test]
fn norms_and_gates_keep_every_rounding() {
    on_every_isa(|isa, random| {
        check_norms::<f32>(isa, random, 0.0);
        check_norms::<f16>(isa, random, 1e-3);
        check_norms::<bf16>(isa, random, 8e-3);
    });
}

#[test]
fn half_precision_conversions_match_on_every_code_and_boundary() {
    on_every_isa(|isa, _| {
        for dtype in [DType::F16, DType::BF16] {
            let (bits, mut values) = ((0..=u16::MAX).collect_vec(), vec![0f32; 1 << 16]);
            <f32 as Domain>::load(isa, dtype, bytemuck::cast_slice(&bits), 1, &mut values);
            let near = values
                .iter()
                .tuple_windows()
                .map(|(a, b)| a.midpoint(*b))
                .flat_map(|x| [x.next_down(), x, x.next_up()]);
            let probes = values.iter().copied().chain(near).chain([65519.9, 65520.0, f32::MAX]).collect_vec();
            let mut stored = vec![0u16; probes.len()];
            <f32 as Domain>::store(isa, &probes, dtype, bytemuck::cast_slice_mut(&mut stored));
            with_element!(dtype, |T| {
                assert_close(
                    &values,
                    &bytemuck::cast_slice::<u16, T>(&bits).iter().map(|x| x.to_f64()).collect_vec(),
                    0.0,
                    isa,
                );
                let got = stored.iter().map(|&bits| values[usize::from(bits)]).collect_vec();
                assert_close(&got, &probes.iter().map(|&x| T::from_f32(x).to_f64()).collect_vec(), 0.0, (isa, dtype));
            });
        }
    });
}

#[test]
fn eight_bit_floats_match_their_scalar_form_on_every_code_and_boundary() {
    on_every_isa(|isa, _| {
        for dtype in [DType::E4M3, DType::E4M3Fnuz, DType::E5M2, DType::E5M2Fnuz, DType::Hif8] {
            let (coding, (_, largest)) = (Affine { scale: 1.0, code: dtype.into() }, dtype.code_range().unwrap());
            let (all, mut values) = ((0..=255).collect_vec(), vec![0f32; 256]);
            codes::decode(isa, &all, coding, &mut values);
            let near = values.iter().copied().sorted_by(f32::total_cmp).tuple_windows().map(|(a, b)| a.midpoint(b));
            let mut probes =
                near.flat_map(|x| [x.next_down(), x, x.next_up()]).chain(values.clone()).chain([1e9]).collect_vec();
            let mut stored = vec![0; probes.len()];
            codes::encode(isa, &probes, coding, &mut stored);
            let wanted = with_element!(dtype, |T| probes
                .iter()
                .map(|x| T::from_f32(x.clamp(-largest, largest)).to_f64())
                .collect_vec());
            assert_close(
                &stored.iter().map(|&code| values[usize::from(code)]).collect_vec(),
                &wanted,
                0.0,
                (isa, dtype),
            );
            codes::round(isa, coding.code, &mut probes);
            assert_close(&probes, &wanted, 0.0, (isa, dtype));
        }
    });
}

#[test]
fn symmetric_codes_are_those_of_a_true_division() {
    on_every_isa(|isa, random| {
        // The reciprocal is least exact just under a power of two.
        let hardest = std::iter::successors(Some(2f32), |size| Some(size.next_down())).take(20);
        let sizes = (0..300).map(|_| 10f32.powf(80.0 * random.f32() - 44.0)).chain(hardest).chain([0.0]).collect_vec();
        for size in sizes {
            // Near every tie, where a bare product with the reciprocal goes wrong.
            let ties = (-127..127).map(|code| (code as f32 + 0.5) * size).flat_map(|x| [x.next_down(), x, x.next_up()]);
            let row = ties.map(|x| if size == 0.0 { 0.0 } else { x }).chain([127.0 * size]).collect_vec();
            let (mut codes, mut scale) = (vec![9; row.len()], [0.0]);
            let (out, known) =
                ((MatrixMut::new(&mut codes, 1, row.len()), MatrixMut::new(&mut scale, 1, 1)), [127.0 * size]);
            let peaks = if random.bool() { Peaks::Known(&known) } else { Peaks::AfterSmoothing(None) };
            quantize::symmetric(isa, Matrix::new(&row, 1, row.len()), peaks, out, Traffic::new(&[], random.bool()));
            let [scale] = scale;
            assert_eq!(scale, 127.0 * size / 127.0);
            let wanted = row.iter().map(|x| (x / scale).round_ties_even().clamp(-127.0, 127.0) as i8 as u8);
            assert!(codes.into_iter().eq(wanted), "{isa} {size}");
        }
    });
}

#[test]
fn softmax_and_sum() {
    on_every_isa(|isa, random| {
        for (width, offset) in iproduct!(LENGTHS, [0.0, -1000.0, f32::MIN, f32::NEG_INFINITY]) {
            let values = floats(random, width);
            assert_close(&[sum(isa, &values)], &[values.iter().copied().map(f64::from).sum()], 1e-5, (isa, width));
            let mut row = values.iter().map(|value| value + offset).collect_vec();
            let peak = f64::from(row.iter().copied().fold(f32::NEG_INFINITY, f32::max));
            let weights = row.iter().map(|&x| (f64::from(x) - peak).exp()).collect_vec();
            softmax(isa, &mut row);
            assert_close(
                &row,
                &weights.iter().map(|weight| weight / weights.iter().sum::<f64>()).collect_vec(),
                1e-6,
                (isa, width),
            );
        }
    });
}

fn per_token(isa: Isa, values: &[f32], width: usize, mixing: Mixing) -> (Vec<u8>, quantize::Codings) {
    let (rows, mut codes) = (values.len() / width, vec![9; values.len()]);
    let out = MatrixMut::new(&mut codes, rows, width);
    let codings = quantize::per_token(isa, Matrix::new(values, rows, width), mixing, out, &mut Buffer::default());
    (codes, codings)
}

fn hadamard(row: &[f32]) -> Vec<f32> {
    let sign = |a: usize, b: usize| if (a & b).count_ones().is_multiple_of(2) { 1.0 } else { -1.0 };
    let mixed = |block: &[f32], to: usize| block.iter().enumerate().map(|(from, x)| x * sign(from, to)).sum::<f32>();
    let all = iproduct!(row.chunks(ROTATION_BLOCK), 0..ROTATION_BLOCK);
    all.map(|(block, to)| mixed(block, to) / (ROTATION_BLOCK as f32).sqrt()).collect()
}

#[test]
fn per_token_codes_are_within_half_a_step() {
    on_every_isa(|isa, random| {
        let widths = LENGTHS.map(|width| (width, false)).into_iter().chain([1, 3].map(|n| (n * ROTATION_BLOCK, true)));
        for ((width, rotates), offset, rows) in iproduct!(widths, [0.0, 3.0, -3.0], [1, 5, MOST_ROWS]) {
            let (values, smoothing) =
                (floats(random, rows * width).iter().map(|x| x + offset).collect_vec(), floats(random, width));
            let (codes, codings) = per_token(isa, &values, width, Mixing { smoothing: Some(&smoothing), rotates });
            for (index, (row, codes)) in values.chunks(width).zip(codes.chunks(width)).enumerate() {
                let wanted = row.iter().zip(&smoothing).map(|(value, factor)| value * factor).collect_vec();
                let (wanted, scale) = (if rotates { hadamard(&wanted) } else { wanted }, codings.scales[index]);
                let (low, high) = wanted.iter().fold((0f32, 0f32), |(low, high), &x| (low.min(x), high.max(x)));
                assert_close(&[scale * 255.0], &[(high - low).into()], 1e-6, (isa, width));
                assert_eq!(Extent::of(isa, &wanted), Extent { low, high });
                let (mut decoded, code) = (vec![0.0; width], Code { dtype: DType::U8, zero: codings.zeros[index] });
                codes::decode(isa, codes, Affine { scale, code }, &mut decoded);
                assert!(
                    decoded.iter().zip(&wanted).all(|(got, wanted)| (got - wanted).abs() <= 0.501 * scale),
                    "{isa} {width}"
                );
            }
        }
    });
}

#[test]
fn zero_rows_stay_zero_and_nan_reaches_only_its_own_scale() {
    on_every_isa(|isa, _| {
        for (at, poison) in iproduct!([20, 39], [f32::NAN, -f32::NAN]) {
            let mut rows = [[0.0; 20], [1.0; 20]].concat();
            rows[at] = poison;
            let (codes, quantize::Codings { scales, zeros }) = per_token(isa, &rows, 20, Mixing::default());
            assert!(scales[0].is_finite() && codes[..20] == [zeros[0] as u8; 20] && scales[1].is_nan(), "{isa}");
        }
    });
}

#[test]
fn given_codings_round_halves_to_even_before_the_zero_point() {
    on_every_isa(|isa, _| {
        let (row, mut codes) = ([1.0, 3.0, -1.0, -3.0, 1e20, -1e20], [0; 6]);
        codes::encode(isa, &row, Affine { scale: 2.0, code: Code { dtype: DType::U8, zero: 7 } }, &mut codes);
        assert_eq!(codes, [7, 9, 7, 5, 255, 0]);
        codes::encode(isa, &row, Affine { scale: 2.0, code: Code { dtype: DType::I8, zero: -1 } }, &mut codes);
        assert_eq!(codes.map(|code| code as i8), [-1, 1, -1, -3, 127, -128]);
    });
}

#[test]
fn a_copy_past_the_caches_is_whole_at_any_alignment() {
    on_every_isa(|isa, random| {
        for (length, skipped) in itertools::iproduct!([0, 1, 17, 512, 1500], [0, 1, 9]) {
            let (source, mut target) = (floats(random, length), vec![7.0; length + 10]);
            qfuse_kernels::memory::copy_past_caches(isa, &source, &mut target[skipped..][..length]);
            assert_eq!(target, [vec![7.0; skipped], source, vec![7.0; 10 - skipped]].concat(), "{isa}");
        }
    });
}
