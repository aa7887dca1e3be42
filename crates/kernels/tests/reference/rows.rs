use crate::{LENGTHS, assert_close, floats, on_every_isa};
use itertools::{Itertools, iproduct};
use qfuse_kernels::elementwise::{Domain, coarse_unary, exact, sum};
use qfuse_kernels::quantize::{self, Extent};
use qfuse_kernels::{norm::Norm, softmax::softmax};
use qfuse_scalar::{Affine, Binary, NormKind, Unary};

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

#[test]
fn norms_of_sums() {
    on_every_isa(|isa, random| {
        for (width, count, kind) in iproduct!(LENGTHS, 1..=3, [NormKind::Layer, NormKind::Rms]) {
            let [mut a, b, c, weight, shift] = [(); 5].map(|()| floats(random, width));
            a.iter_mut().for_each(|value| *value += 100.0);
            let terms = &[&a[..], &b, &c][..count];
            let (mut total, mut out) = (vec![0.0; width], vec![0.0; width]);
            Norm { kind, epsilon: 0.01, weight: Some(&weight), shift: Some(&shift) }.apply(
                isa,
                terms,
                Some(&mut total),
                &mut out,
            );
            assert_eq!(total, (0..width).map(|at| terms.iter().map(|term| term[at]).sum::<f32>()).collect_vec());
            let mean = |values: &[f64]| values.iter().sum::<f64>() / width as f64;
            let total = total.into_iter().map(f64::from).collect_vec();
            let centre = if kind == NormKind::Layer { mean(&total) } else { 0.0 };
            let deviation = (mean(&total.iter().map(|x| (x - centre).powi(2)).collect_vec()) + 0.01).sqrt();
            let wanted =
                (0..width).map(|at| (total[at] - centre) / deviation * f64::from(weight[at]) + f64::from(shift[at]));
            assert_close(&out, &wanted.collect_vec(), 1e-4, (isa, width, kind));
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
            quantize::decode(
                isa,
                &codes,
                Affine { scale: scale.into(), zero: zero.into(), signed: false },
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
        quantize::with_coding(isa, &row, Affine { scale: 2.0.into(), zero: 7, signed: false }, &mut codes);
        assert_eq!(codes, [7, 9, 7, 5, 255, 0]);
        quantize::with_coding(isa, &row, Affine { scale: 2.0.into(), zero: -1, signed: true }, &mut codes);
        assert_eq!(codes.map(|code| code as i8), [-1, 1, -1, -3, 127, -128]);
    });
}
