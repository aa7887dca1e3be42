//! The GEMM on one core at the shapes of MiniLM and BERT, with its full epilogue, against the peak of that core's
//! vector units. Names start with the instruction set, so `cargo bench -p qfuse-benches avx2/` picks one.

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use qfuse_kernels::gemm::{Cell, Epilogue, Layout, Left, Packed, multiply};
use qfuse_kernels::{Buffer, Isa, Matrix, MatrixMut};
use qfuse_runtime::peak_rate;
use std::iter::repeat_with;
use std::time::{Duration, Instant};

const ROWS: usize = 128;

/// Times `work`, which does `units` of something, and prints its median share of the rate that `limit` measures.
fn against_limit(criterion: &mut Criterion, name: &str, units: usize, limit: impl Fn() -> f64, mut work: impl FnMut()) {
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

fn product(criterion: &mut Criterion, isa: Isa, integer: bool, depth: usize, columns: usize) {
    let mut random = fastrand::Rng::with_seed(0);
    let size = depth * columns.max(ROWS);
    // Bell-shaped around the zero point, as rotated activations are. With AVX2 the time depends on that.
    let codes: Vec<u8> = repeat_with(|| (0..4).map(|_| random.u8(..64)).sum()).take(size).collect();
    let floats: Vec<f32> = repeat_with(|| random.f32() - 0.5).take(size).collect();
    let (layout, [mut cells, mut out]) =
        (Layout::new(isa, if integer { Cell::Bytes } else { Cell::Float }, depth, columns), <[Buffer; 2]>::default());
    let (cells, out) = (cells.take(layout.cells()), out.take(ROWS * columns));
    let (zeros, mut epilogue) = ([127; ROWS], Epilogue { bias: Some(&floats[..]), ..Epilogue::default() });
    let left = if integer {
        layout.pack_codes(isa, Matrix::new(&codes, depth, columns), true, cells);
        (epilogue.row_zeros, epilogue.row_scales, epilogue.column_scales) =
            (Some(&zeros[..]), Some(&floats[..]), Some(&floats[..]));
        Left::Codes(Matrix::new(&codes, ROWS, depth))
    } else {
        layout.pack_floats(isa, Matrix::new(&floats, depth, columns), cells);
        Left::Floats(Matrix::new(&floats, ROWS, depth))
    };
    let name = format!("{isa}/gemm {} {ROWS}x{depth}x{columns}", if integer { "int8" } else { "f32" });
    let work =
        || multiply(isa, left, Packed { layout, cells }, 0..columns, &epilogue, MatrixMut::new(out, ROWS, columns));
    against_limit(criterion, &name, ROWS * depth * columns, || peak_rate(isa, integer), work);
}

fn products(criterion: &mut Criterion) {
    for (isa, integer) in Isa::available().flat_map(|isa| [(isa, true), (isa, false)]) {
        for width in [384, 768] {
            for (depth, columns) in [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)] {
                product(criterion, isa, integer, depth, columns);
            }
        }
    }
}

criterion_group!(benches, products);
criterion_main!(benches);
