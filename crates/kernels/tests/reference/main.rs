//! Each kernel against a plain reference, on every instruction set that the machine has.

mod attention;
mod blocks;
mod gemm;
mod rows;

use fastrand::Rng;
use qfuse_kernels::Isa;

/// Lengths around the register widths and their multiples.
const LENGTHS: [usize; 10] = [1, 3, 4, 7, 8, 16, 17, 63, 64, 101];

fn on_every_isa(mut check: impl FnMut(Isa, &mut Rng)) {
    Isa::available().for_each(|isa| check(isa, &mut Rng::with_seed(1)));
}

fn floats(random: &mut Rng, count: usize) -> Vec<f32> {
    (0..count).map(|_| 4.0 * random.f32() - 2.0).collect()
}

#[track_caller]
fn assert_close(got: &[f32], wanted: &[f64], tolerance: f64, case: impl std::fmt::Debug) {
    assert_eq!(got.len(), wanted.len());
    for (index, (&got, &wanted)) in got.iter().zip(wanted).enumerate() {
        let close = got == wanted as f32 || (f64::from(got) - wanted).abs() <= tolerance * wanted.abs().max(1.0);
        assert!(close || got.is_nan() && wanted.is_nan(), "{case:?}: element {index} is {got}, not {wanted}");
    }
}
