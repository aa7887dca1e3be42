//! Attention for one head of one sequence.
//!
//! Every variant is one tiled algorithm (`tiled`). The variants differ in how their operands are made ready for it:
//! `given` applies static scales and `blocks` scales by block. Its sums are arranged otherwise for int8 (`lanes`) and
//! for one token (`single`). [`packed`] takes whole batches that are coded already.

mod ahead;
mod blocks;
mod given;
mod lanes;
mod mask;
mod operands;
pub mod packed;
mod single;
mod tiled;
mod weights;

use crate::{Buffer, Isa, Matrix, MatrixMut};
use qfuse_scalar::{Bend, Products};
use std::ops::Range;
use tiled::{Scheme, Tiled};

/// Runs of queries that start at a multiple of this are made of whole blocks.
pub const QUERY_GRAIN: usize = tiled::MOST_QUERIES;

#[derive(Clone, Copy)]
pub enum Keys<'a> {
    /// One row a key.
    Rows(Matrix<'a, f32>),
    /// One column a key.
    Columns(Matrix<'a, f32>),
}

/// A matrix that a stride of 0 repeats along that axis.
#[derive(Clone, Copy)]
pub struct Plane<'a> {
    pub values: &'a [f32],
    pub row_stride: usize,
    pub column_stride: usize,
}

impl<'a> Plane<'a> {
    pub const ONE: Self = Self::constant(&1.0);

    pub const fn constant(value: &'a f32) -> Self {
        Self { values: std::slice::from_ref(value), row_stride: 0, column_stride: 0 }
    }

    #[inline(always)]
    fn at(&self, row: usize, column: usize) -> f32 {
        self.values[row * self.row_stride + column * self.column_stride]
    }
}

/// `softmax(bend(scale · queries · keysᵀ) + mask) · values`
#[derive(Clone, Copy)]
pub struct Head<'a> {
    pub queries: Matrix<'a, f32>,
    pub keys: Keys<'a>,
    pub values: Matrix<'a, f32>,
    /// Copies of the first keys and values, one row each, which a single query reads in their place.
    pub pasts: [Option<Matrix<'a, f32>>; 2],
    /// Whether the queries are heads of one token, with one row of the mask for all. They are then computed at
    /// once, each as if it were a single query. Only for float and int8 products.
    pub is_one_token: bool,
    /// One row a query and one column a key.
    pub mask: Option<Plane<'a>>,
    /// Whether the last head that used the scratch had this very mask, sizes and products, which spares reading it.
    pub repeats_mask: bool,
    pub scale: f32,
    pub bend: Option<Bend>,
    pub products: Products,
    /// For [`Products::Static`]: the scales of the queries, keys, values and probabilities, one row a token.
    pub scales: [Plane<'a>; 4],
    /// Whether a row whose softmax is undefined, as with every key at -∞, gives zeros in place of NaN.
    pub zero_undefined_rows: bool,
}

#[derive(Default)]
pub struct Scratch {
    tiled: tiled::Scratch,
    key_rows: Buffer,
    /// Queries, keys and values on their way to the tiles.
    operands: [blocks::Scratch; 3],
}

impl Scratch {
    /// Names the queries, keys and values of the head after the one that is about to run, which will fetch them.
    pub fn foresee(&mut self, operands: [Matrix<f32>; 3]) {
        self.tiled.next_head = ahead::NextHead::new(operands);
    }
}

impl<'a> Head<'a> {
    /// Float attention with the usual scale, `1/√depth`, and no mask.
    pub fn new(queries: Matrix<'a, f32>, keys: Matrix<'a, f32>, values: Matrix<'a, f32>) -> Self {
        let (keys, scale, scales) = (Keys::Rows(keys), (queries.columns as f32).sqrt().recip(), [Plane::ONE; 4]);
        Self {
            queries,
            keys,
            values,
            pasts: [None; 2],
            is_one_token: false,
            mask: None,
            repeats_mask: false,
            scale,
            bend: None,
            products: Products::Float,
            scales,
            zero_undefined_rows: false,
        }
    }

    /// Computes some rows of the result. Each is the same whichever others are computed with it.
    pub fn attend(&self, isa: Isa, rows: Range<usize>, out: MatrixMut<f32>, scratch: &mut Scratch) {
        let keys = match self.keys {
            Keys::Rows(rows) => rows,
            Keys::Columns(columns) => to_rows(columns, &mut scratch.key_rows),
        };
        let operands = [self.queries, keys, self.values];
        let (operands, scheme) = match self.products {
            Products::Float => (operands, Scheme::Float),
            Products::Int8 => (operands, Scheme::Int8),
            Products::Static(codes) => given::prepare(isa, operands, codes, self.scales, &mut scratch.operands),
            Products::Blocks { format, p_scale } => {
                blocks::prepare(isa, operands, format, p_scale.0, &mut scratch.operands)
            }
        };
        let (
            [queries, keys, values],
            Self { pasts, is_one_token, mask, repeats_mask, scale, bend, zero_undefined_rows, .. },
        ) = (operands, *self);
        let hiding_gap = self.products.hiding_gap();
        Tiled {
            queries,
            keys,
            values,
            pasts,
            is_one_token,
            mask,
            repeats_mask,
            hiding_gap,
            scale,
            bend,
            scheme,
            zero_undefined_rows,
        }
        .run(isa, rows, out, &mut scratch.tiled);
    }
}

fn to_rows<'a>(columns: Matrix<f32>, buffer: &'a mut Buffer) -> Matrix<'a, f32> {
    let rows = buffer.take::<f32>(columns.rows * columns.columns);
    for channel in 0..columns.rows {
        for (key, &value) in columns.row(channel).iter().enumerate() {
            rows[key * columns.rows + channel] = value;
        }
    }
    Matrix::new(rows, columns.columns, columns.rows)
}
