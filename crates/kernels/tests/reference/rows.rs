use crate::{LENGTHS, assert_close, floats, on_every_isa};
use itertools::{Itertools, iproduct};
use qfuse_kernels::elementwise::{Domain, coarse_unary, exact, sum};
use qfuse_kernels::norm::{Branch, Norm};
use qfuse_kernels::quantize::{self, Extent};
use qfuse_kernels::{Ahead, Isa, codes, softmax::softmax};
use qfuse_scalar::{Affine, Binary, Code, DType, Element, NormKind, Unary, bf16, f16, with_element};
use qfuse_simd::Storage;

#[test]
fn functions_follow_their_definitions() {
    let specials =
        [0.0, -0.0, 1e-20, 0.5, 1.5, 2.5, -2.5, 88.5, -88.5, 200.0, -200.0, 1e30, -1e30, f32::INFINITY, f32::NAN];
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

/// `ulp` is the relative step of `T`: a result may round the other way, but no further.
fn check_norms<T: Storage>(isa: Isa, random: &mut fastrand::Rng, ulp: f64) {
    for (width, count, kind) in iproduct!(LENGTHS, 1..=3, [NormKind::Layer, NormKind::Rms]) {
        let [a, b, c, weight, shift] = [(); 5].map(|()| floats(random, width));
        let narrow = |values: Vec<f32>, offset: f32| values.into_iter().map(|x| T::from_f32(x + offset)).collect_vec();
        let (a, b, c) = (narrow(a, 100.0), narrow(b, 0.0), narrow(c, 0.0));
        let terms = &[&a[..], &b, &c][..count];
        let (mut total, mut first, mut second) = (vec![T::zeroed(); width], vec![0.0; width], vec![0.0; width]);
        let norm = Norm { kind, epsilon: 0.01, rounding: T::DTYPE, ahead: Ahead::default() };
        let plain = Branch { weight: None, shift: None, out: &mut second };
        norm.apply(
            isa,
            terms,
            Some(&mut total),
            Branch { weight: Some(&weight), shift: Some(&shift), out: &mut first },
            Some(plain),
        );
        let total = total.into_iter().map(T::to_f64).collect_vec();
        assert_eq!(
            total,
            (0..width)
                .map(|at| terms.iter().fold(0.0, |sum, term| rounded::<T>(sum + term[at].to_f64())))
                .collect_vec()
        );
        let mean = |values: &[f64]| values.iter().sum::<f64>() / width as f64;
        let centre = if kind == NormKind::Layer { mean(&total) } else { 0.0 };
        let deviation = (mean(&total.iter().map(|x| (x - centre).powi(2)).collect_vec()) + 0.01).sqrt();
        let unit = total.iter().map(|x| (x - centre) / deviation).collect_vec();
        let wanted = (0..width).map(|at| unit[at] * f64::from(weight[at]) + f64::from(shift[at]));
        assert_close(&first, &wanted.collect_vec(), 1e-4 + ulp, (isa, width, kind, T::DTYPE));
        assert_close(&second, &unit, 1e-4 + ulp, (isa, width, kind, T::DTYPE));
        assert!(first.iter().all(|&x| rounded::<T>(x.into()) == f64::from(x)));
    }
    for width in LENGTHS {
        let (row, mut out) = (floats(random, 2 * width).into_iter().map(T::from_f32).collect_vec(), vec![0.0; width]);
        let norm = Norm { kind: NormKind::SiluMul, epsilon: 0.0, rounding: T::DTYPE, ahead: Ahead::default() };
        norm.apply(isa, &[&row], None, Branch { weight: None, shift: None, out: &mut out }, None);
        let wanted = (0..width)
            .map(|at| rounded::<T>(rounded::<T>(exact(Unary::Silu, row[at].to_f64())) * row[width + at].to_f64()));
        assert_close(&out, &wanted.collect_vec(), 1e-6, (isa, width, T::DTYPE));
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
        for size in (0..300).map(|_| 10f32.powf(80.0 * random.f32() - 44.0)).chain([0.0, 1.0]) {
            // Near every tie, where a bare product with the reciprocal goes wrong.
            let ties = (-127..127).map(|code| (code as f32 + 0.5) * size).flat_map(|x| [x.next_down(), x, x.next_up()]);
            let row = ties.map(|x| if size == 0.0 { 0.0 } else { x }).chain([127.0 * size]).collect_vec();
            let mut codes = vec![9; row.len()];
            let scale = quantize::symmetric(isa, &row, None, &mut codes, Ahead::default());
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

#[test]
fn per_token_codes_are_within_half_a_step() {
    on_every_isa(|isa, random| {
        for (width, offset) in iproduct!(LENGTHS, [0.0, 3.0, -3.0]) {
            let (mut row, smoothing, mut codes) = (floats(random, width), floats(random, width), vec![0; width]);
            row.iter_mut().for_each(|value| *value += offset);
            let (scale, zero) = quantize::per_token(isa, &row, Some(&smoothing), &mut codes);
            let wanted = row.iter().zip(&smoothing).map(|(value, factor)| value * factor).collect_vec();
            let (low, high) = wanted.iter().fold((0f32, 0f32), |(low, high), &x| (low.min(x), high.max(x)));
            assert_close(&[scale * 255.0], &[(high - low).into()], 1e-6, (isa, width));
            assert_eq!(Extent::of(isa, &wanted), Extent { low, high });
            let mut decoded = vec![0.0; width];
            codes::decode(
                isa,
                &codes,
                Affine { scale, code: Code { dtype: DType::U8, zero: zero.into() } },
                &mut decoded,
            );
            assert!(
                decoded.iter().zip(&wanted).all(|(got, wanted)| (got - wanted).abs() <= 0.501 * scale),
                "{isa} {width}"
            );
        }
    });
}

#[test]
fn zero_rows_stay_zero_and_nan_reaches_the_scale() {
    on_every_isa(|isa, _| {
        let mut codes = [9; 20];
        let (scale, zero) = quantize::per_token(isa, &[0.0; 20], None, &mut codes);
        assert!(scale.is_finite() && codes == [zero; 20]);
        for (at, poison) in iproduct!([0, 19], [f32::NAN, -f32::NAN]) {
            let mut row = [1.0; 20];
            row[at] = poison;
            assert!(quantize::per_token(isa, &row, None, &mut codes).0.is_nan(), "{isa}");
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
