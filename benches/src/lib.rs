//! Benchmarks that are read against a limit of the machine, measured in turns with them.

use criterion::{Criterion, Throughput};
pub use qfuse_runtime::peak_rate;
use std::time::{Duration, Instant};

/// Times `work`, which does `units` of something, and prints its median share of the rate that `limit` measures.
pub fn against_limit(
    criterion: &mut Criterion,
    name: &str,
    units: usize,
    limit: impl Fn() -> f64,
    mut work: impl FnMut(),
) {
    let mut shares = vec![];
    let mut group = criterion.benchmark_group(name);
    group.throughput(Throughput::Elements(units as u64)).sample_size(20);
    group.warm_up_time(Duration::from_millis(200)).measurement_time(Duration::from_secs(1));
    group.bench_function("run", |bencher| {
        bencher.iter_custom(|runs| {
            let start = Instant::now();
            (0..runs).for_each(|_| work());
            let elapsed = start.elapsed();
            shares.push(units as f64 * runs as f64 / elapsed.as_secs_f64() / limit());
            elapsed
        });
    });
    shares.sort_by(f64::total_cmp);
    if let Some(share) = shares.get(shares.len() / 2) {
        println!("{name}: {:.1}% of the limit\n", 100.0 * share);
    }
}
