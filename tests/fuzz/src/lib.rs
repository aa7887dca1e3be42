use qfuse_tests::hostile::Format;

/// libFuzzer's own change of some bytes one time in four, and otherwise one that knows the format.
pub fn mutate(format: &impl Format, data: &mut [u8], size: usize, max_size: usize, seed: u32) -> usize {
    let mut random = fastrand::Rng::with_seed(seed.into());
    let changed = (random.u8(..4) > 0).then(|| format.mutate(&data[..size], &mut random));
    let Some(changed) = changed.filter(|changed| changed.len() <= max_size) else {
        return libfuzzer_sys::fuzzer_mutate(data, size, max_size);
    };
    data[..changed.len()].copy_from_slice(&changed);
    changed.len()
}
