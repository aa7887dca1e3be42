#![no_main]

use libfuzzer_sys::{fuzz_mutator, fuzz_target};
use qfuse_tests::hostile::{Onnx, survive};
use std::sync::LazyLock;

static FORMAT: LazyLock<Onnx> = LazyLock::new(Onnx::examples_at_hand);

fuzz_mutator!(|data: &mut [u8], size: usize, most: usize, seed: u32| {
    qfuse_fuzz::mutate(&*FORMAT, data, size, most, seed)
});

fuzz_target!(init: { LazyLock::force(&FORMAT); }, |file: &[u8]| survive::onnx(file));
