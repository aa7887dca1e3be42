//! Matrix products: `Matmul`, `MatmulInteger` and `Linear`, all on one GEMM.

use super::cuts::Cuts;
use super::ending::{Producer, Sides, produce};
use super::strided::Strided;
use super::weights::{layout_of, pack};
use super::{Call, Output, matrix, rows_of};
use anyhow::Result;
use qfuse_ir::fused::{Ending, Linear};
use qfuse_ir::{Binary, DType, TensorView, Unary};
use qfuse_kernels::elementwise::{Domain, coarse_unary};
use qfuse_kernels::gemm::{self, COLUMN_GRAIN, Epilogue, Layout, Left, ROW_GRAIN, centred_sum};
use qfuse_kernels::{Buffer, Matrix, MatrixMut};
use std::ops::Range;

/// The most rows in a task. Its left operand and a panel of weights then share the second-level cache.
const MOST_ROWS: usize = 128;
/// A thread needs this many rows to itself before reading all the weights alone is cheaper than sharing rows.
const ROWS_TO_OWN: usize = 48;
/// The most bytes of floats that a task should hold for its ending.
const MOST_HELD_BYTES: usize = 400 << 10;

#[derive(Default)]
pub(super) struct Scratch {
    packed: Buffer,
    codes: Buffer,
    column_zeros: Buffer,
}

struct Product<'a> {
    call: &'a Call<'a>,
    /// The rows of the result for each matrix of the right operand.
    batch_rows: usize,
    /// From a row of the result to the left operand's row, its zero point and its scale.
    left_rows: Strided,
    row_zeros: Option<(&'a [u8], Strided)>,
    row_scales: Option<&'a [f32]>,
    /// From a batch entry to the right operand's matrix, and to its row of zero points.
    right_matrices: Strided,
    column_zeros: Option<(TensorView<'a>, Strided)>,
    epilogue: Epilogue<'a>,
    activation: Option<Unary>,
    coarse: bool,
    residual: Option<Matrix<'a, f32>>,
}

fn all_but(shape: &[usize], last: usize) -> &[usize] {
    &shape[..shape.len().saturating_sub(last)]
}

impl<'a> Product<'a> {
    /// `zeros` gives the positions of the two zero points among the operands.
    fn new(call: &'a Call<'a>, shape: &[usize], zeros: [usize; 2]) -> Self {
        let (left, right) = (call.operand(0), call.operand(1));
        let [row_zeros, column_zeros] = zeros.map(|index| call.operands.get(index).copied().flatten());
        let batch = if right.shape.len() == 2 { &[] } else { all_but(shape, 2) };
        Self {
            call,
            batch_rows: if batch.is_empty() { rows_of(shape).0 } else { shape[shape.len() - 2] },
            left_rows: Strided::broadcast(all_but(left.shape, 1), all_but(shape, 1)),
            row_zeros: row_zeros
                .map(|zeros| (zeros.bytes, Strided::broadcast(all_but(zeros.shape, 1), all_but(shape, 1)))),
            row_scales: None,
            right_matrices: Strided::broadcast(all_but(right.shape, 2), batch),
            column_zeros: column_zeros.map(|zeros| (zeros, Strided::broadcast(all_but(zeros.shape, 2), batch))),
            epilogue: Epilogue::default(),
            activation: None,
            coarse: false,
            residual: None,
        }
    }

    fn run(&self, ending: Option<Ending>, results: &mut [Output], staging: &mut Buffer) -> Result<()> {
        let (team, layout) = (self.call.team, layout_of(self.call.isa, self.call.operand(1)));
        let (rows, batches) = (self.batch_rows, rows_of(results[0].shape).0 / self.batch_rows.max(1));
        let tasks = team.tasks_for(cycles(layout, rows).saturating_mul(batches));
        let held = if ending.is_some() { MOST_HELD_BYTES / (4 * layout.columns).max(1) } else { MOST_ROWS };
        let (row_parts, column_parts) = if tasks == 1 || batches >= team.threads() {
            (rows.div_ceil(MOST_ROWS), 1)
        } else if rows >= ROWS_TO_OWN * team.threads() {
            (rows.div_ceil(held.clamp(4 * ROW_GRAIN, MOST_ROWS)).next_multiple_of(team.threads()), 1)
        } else if self.call.weights.is_some() {
            (rows.div_ceil(MOST_ROWS), tasks)
        } else {
            (tasks.min(team.threads()).max(rows.div_ceil(MOST_ROWS)), 1)
        };
        let grid = (
            Cuts::new(rows, row_parts, ROW_GRAIN).repeated(batches),
            Cuts::new(layout.columns, column_parts, COLUMN_GRAIN),
        );
        produce(self.call, self, grid, ending, results, staging)
    }

    /// The zero points of one matrix's columns as the packed, signed codes see them, unless they are all zero.
    fn column_zeros<'b>(&self, batch: usize, columns: Range<usize>, room: &'b mut Buffer) -> Option<&'b [i32]> {
        let flip = if self.call.operand(1).dtype == DType::U8 { 0x80 } else { 0 };
        let given = self.column_zeros.as_ref().map_or(&[0][..], |(view, rows)| matrix::<u8>(*view).row(rows.at(batch)));
        let given = if given.len() == 1 { given } else { &given[columns.clone()] };
        if given.iter().fold(0, |any, zero| any | (zero ^ flip)) == 0 {
            return None;
        }
        let zeros = room.take::<i32>(columns.end);
        zeros[columns]
            .iter_mut()
            .zip(given.iter().cycle())
            .for_each(|(wide, zero)| *wide = ((zero ^ flip) as i8).into());
        Some(zeros)
    }
}

/// Roughly how long a product takes. Reading the weights costs about as much as eight rows do.
fn cycles(layout: Layout, rows: usize) -> usize {
    layout.cells().saturating_mul(rows.max(ROW_GRAIN)) / 32
}

impl Producer for Product<'_> {
    fn block(&self, rows: Range<usize>, columns: Range<usize>, out: MatrixMut<f32>, scratch: &mut super::Scratch) {
        let (isa, left, right) = (self.call.isa, self.call.operand(0), self.call.operand(1));
        let (scratch, batch) = (&mut scratch.product, rows.start / self.batch_rows);
        let packed = self.call.weights.unwrap_or_else(|| {
            pack(isa, right, self.right_matrices.at(batch), scratch.packed.take(layout_of(isa, right).cells()))
        });
        let (first, height) = (self.left_rows.at(rows.start), rows.len());
        if left.dtype == DType::F32 {
            let floats = Left::Floats(matrix(left).rows(first..first + height));
            return gemm::multiply(isa, floats, packed, columns, &self.epilogue, out);
        }

        let (mut codes, flip) =
            (matrix::<u8>(left).rows(first..first + height), if left.dtype == DType::I8 { 0x80 } else { 0 });
        if flip != 0 || !codes.columns.is_multiple_of(4) {
            let stride = codes.columns.next_multiple_of(4);
            let copy = scratch.codes.take::<u8>(height * stride);
            for row in 0..height {
                copy[row * stride..]
                    .iter_mut()
                    .zip(codes.row(row))
                    .for_each(|(unsigned, code)| *unsigned = code ^ flip);
            }
            codes = Matrix::strided(copy, height, codes.columns, stride);
        }
        // Rounding the cuts to whole tiles can make a task a little taller than the most.
        const ROOM: usize = MOST_ROWS + ROW_GRAIN;
        let (mut zeros, mut sums, mut scales) = ([0; ROOM], [0; ROOM], [0.0; ROOM]);
        let column_zeros = self.column_zeros(batch, columns.clone(), &mut scratch.column_zeros);
        for (index, row) in rows.enumerate() {
            zeros[index] = (self.row_zeros.as_ref().map_or(0, |(zeros, rows)| zeros[rows.at(row)]) ^ flip).into();
            scales[index] = self.row_scales.map_or(1.0, |scales| scales[row.min(scales.len() - 1)]);
            if column_zeros.is_some() {
                sums[index] = centred_sum(codes.row(index), zeros[index]);
            }
        }
        let epilogue = Epilogue {
            row_zeros: Some(&zeros),
            column_zeros: column_zeros.map(|zeros| (zeros, &sums[..])),
            row_scales: Some(&scales),
            ..self.epilogue
        };
        gemm::multiply(isa, Left::Codes(codes), packed, columns, &epilogue, out);
    }

    fn row(&self, row: usize, first_column: usize, out: &mut [f32], _: Sides, _: &mut super::Scratch) {
        match self.activation {
            Some(activation) if self.coarse => coarse_unary(self.call.isa, activation, out),
            Some(activation) => f32::unary(self.call.isa, activation, out),
            None => {}
        }
        if let Some(residual) = self.residual {
            f32::binary(self.call.isa, Binary::Add, out, &residual.row(row)[first_column..]);
        }
    }
}

pub(super) fn matmul(call: &Call, results: &mut [Output], staging: &mut Buffer) -> Result<()> {
    let epilogue = Epilogue { keep_integers: results[0].dtype == DType::I32, ..Epilogue::default() };
    Product { epilogue, ..Product::new(call, results[0].shape, [2, 3]) }.run(None, results, staging)
}

pub(super) fn linear(how: &Linear, call: &Call, results: &mut [Output], staging: &mut Buffer) -> Result<()> {
    let product = Product {
        row_scales: call.floats(4),
        epilogue: Epilogue { column_scales: call.floats(6), bias: call.floats(2), ..Epilogue::default() },
        activation: how.activation,
        // Only qfuse's own rounding sees these floats.
        coarse: how.ending == Some(Ending::PerToken) && results[0].bytes.is_none(),
        residual: call.operands[3].map(matrix),
        ..Product::new(call, results[0].shape, [5, 7])
    };
    product.run(how.ending, results, staging)
}
