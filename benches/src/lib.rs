//! Benchmarks that are read against a limit of the machine, measured in turns with them.

use criterion::{Criterion, Throughput};
use qfuse_kernels::Isa;
use qfuse_simd::{Simd, Vector, dispatch, outline, with_best_dot};
use std::hint::black_box;
use std::time::{Duration, Instant};

/// Multiply-adds a second on one core, with every operand in a register.
pub fn peak_rate(isa: Isa, integer: bool) -> f64 {
    const ROUNDS: usize = 200_000;
    const SUMS: usize = 12;

    #[inline(always)]
    fn spin<S: Simd>(simd: S, integer: bool) {
        let (mut sums, [a, b]) = black_box((Vector::<S, SUMS>::splat(simd, 0), [1u32, 0x3f80_0000]));
        let (a, b) = (Vector::<S, SUMS>::splat(simd, a << 29), Vector::<S, SUMS>::splat(simd, b));
        for _ in 0..if integer { ROUNDS } else { 0 } {
            sums = sums.dot_bytes(a, b);
        }
        for _ in 0..if integer { 0 } else { ROUNDS } {
            sums = a.mul_add(b, sums);
        }
        black_box(sums);
    }

    let start = Instant::now();
    dispatch!(isa, |simd| with_best_dot!(simd, outline!(simd, spin(simd, integer))));
    (ROUNDS * SUMS * isa.lanes() * if integer { 4 } else { 1 }) as f64 / start.elapsed().as_secs_f64()
}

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
