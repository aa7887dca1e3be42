#![no_main]

use libfuzzer_sys::{fuzz_mutator, fuzz_target};
use qfuse_tests::hostile::Request;
use std::sync::LazyLock;

static FORMAT: LazyLock<Request> = LazyLock::new(Request::default);

fuzz_mutator!(|data: &mut [u8], size: usize, most: usize, seed: u32| {
    qfuse_fuzz::mutate(&*FORMAT, data, size, most, seed)
});

fuzz_target!(init: { LazyLock::force(&FORMAT); }, |line: &[u8]| { FORMAT.answers(line); });
