//! Asks for the next head's operands while this one is computed. A head is a short stretch of every token's row, and
//! no processor foresees such reads.

use crate::{Matrix, MatrixMut, traffic::LINE_BYTES};
use qfuse_simd::Simd;
use std::ops::Range;

/// Beyond this, the next head would push this one out of the second-level cache.
const MOST_BYTES: usize = 400 << 10;

/// Only addresses, which are never read.
#[derive(Clone, Copy, Default)]
struct Rows {
    first: usize,
    stride: usize,
    bytes: usize,
    count: usize,
}

impl Rows {
    #[inline(always)]
    fn of(Matrix { data, rows, columns, stride }: Matrix<f32>) -> Self {
        Self { first: data.as_ptr().addr(), stride: 4 * stride, bytes: 4 * columns, count: rows }
    }

    #[inline(always)]
    fn fetch<S: Simd>(&self, simd: S, row: usize) {
        let (mut line, end) = (self.first + row * self.stride, self.first + row * self.stride + self.bytes);
        while line < end && row < self.count {
            simd.prefetch(std::ptr::without_provenance(line));
            line += LINE_BYTES;
        }
    }
}

#[derive(Clone, Copy, Default)]
pub(super) struct NextHead([Rows; 3]);

impl NextHead {
    pub fn new(operands: [Matrix<f32>; 3]) -> Self {
        let operands = operands.map(Rows::of);
        let fits = operands.iter().map(|rows| rows.count * rows.bytes).sum::<usize>() <= MOST_BYTES;
        if fits { Self(operands) } else { Self::default() }
    }

    /// A block of queries asks for the same `tokens` of the next head and for its own results, over this many turns.
    #[inline(always)]
    pub fn for_block(self, tokens: Range<usize>, out: &mut MatrixMut<f32>, turns: usize) -> Ahead {
        let (first, stride) = out.raw();
        let out = Rows { first: first.addr(), stride: 4 * stride, bytes: 4 * out.columns(), count: out.rows() };
        Ahead { operands: self.0, out, first: tokens.start, done: 0, owed: 0, turns: turns.max(1) }
    }
}

pub(super) struct Ahead {
    operands: [Rows; 3],
    out: Rows,
    first: usize,
    done: usize,
    owed: usize,
    turns: usize,
}

impl Ahead {
    #[inline(always)]
    pub fn turn<S: Simd>(&mut self, simd: S) {
        self.owed += self.out.count;
        while self.owed >= self.turns {
            self.out.fetch(simd, self.done);
            for rows in &self.operands {
                rows.fetch(simd, self.first + self.done);
            }
            (self.done, self.owed) = (self.done + 1, self.owed - self.turns);
        }
    }
}
