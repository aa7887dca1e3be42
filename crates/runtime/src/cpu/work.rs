//! How many products a step has, and how many the processor can do.

use super::{Spans, rows_of};
use qfuse_ir::Op;
use qfuse_ir::fused::{Form, Linear};
use qfuse_kernels::Isa;
use qfuse_simd::{Simd, Vector, dispatch, outline, with_best_dot};
use std::{hint::black_box, time::Instant};

/// From the whole shapes of a step's operands and result. `spans` is as in [`super::Call`].
pub(crate) fn multiply_adds<'a>(
    op: &Op,
    operand: impl Fn(usize) -> &'a [usize],
    result: &[usize],
    spans: Option<(&Spans, bool)>,
) -> usize {
    let ((rows, columns), from_last) = (rows_of(result), |shape: &[usize], axis: usize| shape[shape.len() - axis]);
    let depth = match op {
        Op::Linear(Linear { form: Form::Transposed, .. }) => from_last(operand(1), 1),
        Op::Linear(Linear { form: Form::Blocks, .. }) => rows_of(operand(1)).0,
        Op::Linear(_) | Op::Matmul | Op::MatmulInteger | Op::Convolve(_) => from_last(operand(1), 2),
        Op::Attention(how) => {
            let [k, v] =
                [1, 2].map(|index| how.views[index].arrange(operand(index), |heads| [heads.count, heads.width]));
            let pairs = spans.map_or(rows * from_last(&k, 1), |(spans, packs_queries)| {
                spans.kept.iter().map(|kept| kept.len() * if packs_queries { kept.len() } else { result[1] }).sum()
            });
            return pairs * (columns + columns / from_last(&v, 1).max(1) * from_last(&k, 2));
        }
        _ => return 0,
    };
    spans.filter(|(_, is_packed)| *is_packed).map_or(rows, |(spans, _)| spans.total()) * columns * depth
}

/// Multiply-adds a second on one core, with every operand in a register.
pub fn peak_rate(isa: Isa, integer: bool) -> f64 {
    const ROUNDS: usize = 200_000;
    const SUMS: usize = 12;

    #[inline(always)]
    fn spin<S: Simd>(simd: S, integer: bool) {
        let (mut sums, [a, b]) = black_box((Vector::<S, SUMS>::splat(simd, 0), [1u32, 0x3f80_0000]));
        let (a, b) = (Vector::<S, SUMS>::splat(simd, a << 29), Vector::<S, SUMS>::splat(simd, b));
        for _ in 0..if integer { ROUNDS } else { 0 } {
            // Where products are instructions apart from their sums, constant ones would be taken out of the loop.
            sums = sums.dot_bounded_bytes(if S::DOTS_BYTES { a } else { sums }, b);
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
