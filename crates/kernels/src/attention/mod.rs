//! Attention for one head of one sequence, with float or integer products.
//!
//! Keys and values are packed once. Queries then go through in small blocks, so that scores exist only for a few rows
//! at a time, in cache. Keys that the mask hides from every query are left out from the start.

mod mask;
mod operands;
mod weights;

pub use mask::Mask;

use crate::gemm::{Epilogue, Left, Packed, ROW_GRAIN, centred_sum, multiply_with};
use crate::{Buffer, Isa, Matrix, MatrixMut, quantize};
use operands::Operands;
use qfuse_scalar::Products;
use qfuse_simd::{Simd, dispatch, outline};
use std::ops::Range;

/// How many bytes of scores a block of queries aims for.
const SCORE_BYTES: usize = 16 << 10;
const MOST_QUERIES: usize = 32;

#[derive(Clone, Copy)]
pub enum Keys<'a> {
    /// One row a key.
    Rows(Matrix<'a, f32>),
    /// One column a key.
    Columns(Matrix<'a, f32>),
}

/// `softmax(scale · queries · keysᵀ + mask) · values`
#[derive(Clone, Copy)]
pub struct Head<'a> {
    pub queries: Matrix<'a, f32>,
    pub keys: Keys<'a>,
    pub values: Matrix<'a, f32>,
    pub mask: Option<Mask<'a>>,
    pub scale: f32,
    pub products: Products,
    /// Whether a row whose softmax is undefined, as with every key at -∞, gives zeros in place of NaN.
    pub zero_undefined_rows: bool,
}

#[derive(Default)]
pub struct Scratch {
    visible: Vec<usize>,
    operands: operands::Scratch,
    key_bias: Buffer,
    mask_row: Buffer,
    scores: Buffer,
    codes: Buffer,
}

/// The coding of a block of rows that is about to be a left operand.
struct RowCodings {
    scales: [f32; MOST_QUERIES],
    zeros: [i32; MOST_QUERIES],
    sums: [i32; MOST_QUERIES],
}

impl Head<'_> {
    /// Computes some rows of the result. Each is the same whichever others are computed with it.
    pub fn attend(&self, isa: Isa, queries: Range<usize>, mut out: MatrixMut<f32>, scratch: &mut Scratch) {
        if self.values.rows == 0 {
            return (0..out.rows()).for_each(|row| out.row(row).fill(0.0));
        }
        dispatch!(isa, |simd| self.attend_with(simd, queries, out, scratch))
    }

    #[inline(always)]
    fn attend_with<S: Simd>(&self, simd: S, queries: Range<usize>, mut out: MatrixMut<f32>, scratch: &mut Scratch) {
        let visible = &mut scratch.visible;
        self.find_visible_keys(simd, visible, &mut scratch.mask_row);
        let Operands { keys, values } = outline!(simd, self.pack(simd, visible, &mut scratch.operands));

        // Scores are padded to whole registers with -∞, which spares the softmax any short ones.
        let width = keys.packed.layout.columns;
        let key_bias = scratch.key_bias.take::<f32>(width);
        key_bias[..visible.len()].fill(0.0);
        key_bias[visible.len()..].fill(f32::NEG_INFINITY);
        let query_mask = self.mask.filter(|mask| mask.query_stride != 0);
        if let (Some(mask), None) = (self.mask, query_mask) {
            mask.add_row(0, visible, key_bias);
        }

        let block = (SCORE_BYTES / (4 * width) / ROW_GRAIN * ROW_GRAIN).clamp(ROW_GRAIN, MOST_QUERIES);
        let depth = self.queries.columns;
        let code_stride = depth.max(width).next_multiple_of(16);
        let (scores, codes) = (scratch.scores.take::<f32>(block * width), scratch.codes.take(block * code_stride));
        let mut rows = RowCodings { scales: [0.0; MOST_QUERIES], zeros: [0; MOST_QUERIES], sums: [0; MOST_QUERIES] };
        for first in queries.clone().step_by(block) {
            let count = block.min(queries.end - first);
            let floats = self.queries.rows(first..first + count);
            outline!(simd, self.encode_queries(simd, floats, codes, code_stride, &mut rows));
            let left = self.left(floats, codes, code_stride);
            keys.multiply(simd, left, &rows, Some(key_bias), MatrixMut::new(scores, count, width));

            if let Some(mask) = query_mask {
                for (row, scores) in scores.chunks_exact_mut(width).take(count).enumerate() {
                    mask.add_row(first + row, visible, scores);
                }
            }
            let scores = &mut scores[..count * width];
            outline!(simd, self.weigh(simd, scores, width, visible.len(), codes, code_stride, &mut rows));
            let left = self.left(Matrix::strided(scores, count, visible.len(), width), codes, code_stride);
            let out = out.block(first - queries.start..first - queries.start + count, 0..out.columns());
            values.multiply(simd, left, &rows, None, out);
        }
    }

    /// The floats themselves, or the codes that were made of them.
    #[inline(always)]
    fn left<'a>(&self, floats: Matrix<'a, f32>, codes: &'a [u8], code_stride: usize) -> Left<'a> {
        match self.products {
            Products::Float => Left::Floats(floats),
            _ => Left::Codes(Matrix::strided(codes, floats.rows, floats.columns, code_stride)),
        }
    }

    #[inline(always)]
    fn encode_queries<S: Simd>(
        &self,
        simd: S,
        block: Matrix<f32>,
        codes: &mut [u8],
        stride: usize,
        rows: &mut RowCodings,
    ) {
        for row in 0..block.rows {
            let codes = &mut codes[row * stride..][..block.columns];
            let (scale, zero) = match self.products {
                Products::Float => (1.0, 0),
                Products::Int8 => quantize::per_token_with(simd, block.row(row), None, codes),
                Products::Static { query, .. } => {
                    let coding = query.with_sign(false);
                    quantize::with_coding_with(simd, block.row(row), coding, codes);
                    rows.sums[row] = centred_sum(codes, coding.zero);
                    (coding.scale.0, coding.zero)
                }
            };
            (rows.scales[row], rows.zeros[row]) = (scale * self.scale, zero);
        }
    }
}

/// Packed keys or values with the coding of their columns.
struct Right<'a> {
    packed: Packed<'a>,
    scales: Option<&'a [f32]>,
    zeros: Option<&'a [i32]>,
    /// Whether the rows that it will be multiplied by can have zero points.
    meets_zero_points: bool,
}

impl Right<'_> {
    #[inline(always)]
    fn multiply<S: Simd>(&self, simd: S, left: Left, rows: &RowCodings, bias: Option<&[f32]>, out: MatrixMut<f32>) {
        let epilogue = Epilogue {
            row_zeros: self.meets_zero_points.then_some(&rows.zeros),
            column_zeros: self.zeros.map(|zeros| (zeros, &rows.sums[..])),
            keep_integers: false,
            row_scales: Some(&rows.scales),
            column_scales: self.scales,
            bias,
        };
        multiply_with(simd, left, self.packed, 0..self.packed.layout.columns, &epilogue, out);
    }
}
