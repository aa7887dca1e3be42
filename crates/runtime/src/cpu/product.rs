//! Matrix products and convolutions, plain or as a `Linear`, all on one GEMM.

use super::ending::{Producer, produce};
use super::patches::Rows;
use super::strided::{Strided, strides_of};
use super::tiling::Tiling;
use super::weights::{layout_of, pack};
use super::window::Image;
use super::{Call, Output, matrix, rows_of};
use anyhow::Result;
use bytemuck::{cast_slice, cast_slice_mut};
use qfuse_ir::fused::{Ending, Form, Linear};
use qfuse_ir::{Affine, Binary, DType, Op, TensorView, Type, Unary};
use qfuse_kernels::elementwise::{Domain, coarse_unary};
use qfuse_kernels::gemm::{self, Epilogue, FLOAT_DEPTH_BLOCK, Layout, Left, Nibbles, Packed, centred_sum};
use qfuse_kernels::{Buffer, Matrix, MatrixMut, codes};
use qfuse_simd::{Simd, dispatch};
use std::ops::Range;

/// The position of a linear layer's residual among its operands.
pub(crate) const RESIDUAL: usize = 3;
/// A result with more than this for each thread has left its second-level cache since the memory was last used.
const COLD_BYTES: usize = 512 << 10;

#[derive(Default)]
pub(super) struct Scratch {
    packed: Buffer,
    left: Buffer,
    /// The zero point, sum and scale of each row.
    codings: Buffer,
    /// Zero points, decoded rows or widened weights.
    other: Buffer,
}

struct Product<'a> {
    call: &'a Call<'a>,
    how: &'a Linear,
    layout: Layout,
    /// The rows of the result for each matrix of the right operand.
    batch_rows: usize,
    /// From a row of the result to the left operand's row, its zero point and its scales.
    left_rows: Strided,
    row_zeros: Option<(&'a [u8], Strided)>,
    row_scales: Option<(&'a [f32], Strided)>,
    /// From a batch entry or block to the right operand's matrix, and to its row of zero points.
    right_matrices: Strided,
    column_zeros: Option<(TensorView<'a>, Strided)>,
    /// The blocks of the summed axis that have scales of their own.
    blocks: usize,
    image: Option<Image<'a>>,
    epilogue: Epilogue<'a>,
    /// What is left to do to each row after the epilogue: an activation, the residual, and another activation.
    activations: [Option<Unary>; 2],
    coarse: bool,
    residual: Option<Matrix<'a, f32>>,
}

/// One call of the GEMM.
struct Part {
    rows: Range<usize>,
    columns: Range<usize>,
    /// Which batch entry or block of the right operand.
    matrix: usize,
    /// Which group of a pixel's channels, or which block of a row.
    slice: usize,
}

fn all_but(shape: &[usize], last: usize) -> &[usize] {
    &shape[..shape.len().saturating_sub(last)]
}

impl<'a> Product<'a> {
    /// `zeros` gives the positions of the two zero points among the operands.
    fn new(call: &'a Call<'a>, how: &'a Linear, shape: &[usize], zeros: [usize; 2]) -> Self {
        let (left, right, rows) = (call.operand(0), call.operand(1), all_but(shape, 1));
        let [row_zeros, column_zeros] = zeros.map(|index| call.operands.get(index).copied().flatten());
        let column_zeros = column_zeros.filter(|_| how.form != Form::Nibbles);
        let (is_blocked, is_batched) = (how.form == Form::Blocks, how.form == Form::Matrix && right.shape.len() > 2);
        let matrices = all_but(if is_batched { shape } else { right.shape }, 2);
        Self {
            call,
            how,
            layout: layout_of(call.isa, right, how.form),
            batch_rows: if is_batched { shape[shape.len() - 2] } else { rows_of(shape).0 },
            left_rows: Strided::broadcast(if is_batched { all_but(left.shape, 1) } else { rows }, rows),
            row_zeros: row_zeros.map(|zeros| (zeros.bytes, Strided::broadcast(all_but(zeros.shape, 1), rows))),
            row_scales: None,
            right_matrices: Strided::broadcast(all_but(right.shape, 2), matrices),
            column_zeros: column_zeros.map(|zeros| (zeros, Strided::broadcast(all_but(zeros.shape, 2), matrices))),
            blocks: if is_blocked { right.shape[0] } else { 1 },
            image: if let Form::Convolution(convolution) = how.form {
                Some(Image::new(left, convolution.window, shape))
            } else {
                None
            },
            epilogue: Epilogue::default(),
            activations: [None; 2],
            coarse: false,
            residual: None,
        }
    }

    fn run(&self, results: &mut [Output], staging: &mut Buffer) -> Result<()> {
        let tiling = Tiling {
            layout: self.layout,
            batches: rows_of(results[0].shape).0 / self.batch_rows.max(1),
            rows: self.batch_rows,
            blocks: self.blocks,
            is_prepacked: self.call.weights.is_some(),
            has_ending: self.how.ending.is_some(),
            patch_bytes: self.image.as_ref().map(|_| self.layout.depth * self.call.operand(0).dtype.size()),
            line: self.image.as_ref().and_then(Image::line),
        };
        produce(self.call, self, tiling.grid(self.call.team), self.how.ending, results, staging)
    }

    /// The zero points of one matrix's columns as the packed, signed codes see them, unless they are all zero.
    fn column_zeros<'b>(&self, part: &Part, room: &'b mut Buffer) -> Option<&'b [i32]> {
        let (flip, columns) = (if self.call.operand(1).dtype == DType::U8 { 0x80 } else { 0 }, part.columns.clone());
        let given =
            self.column_zeros.as_ref().map_or(&[0][..], |(view, rows)| matrix::<u8>(*view).row(rows.at(part.matrix)));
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

    fn row_zero(&self, row: usize) -> u8 {
        self.row_zeros.as_ref().map_or(0, |(zeros, rows)| zeros[rows.at(row)])
    }

    /// The left operand's rows. They are copied if they are patches, signed or of odd length.
    fn left<'b>(&'b self, part: &Part, may_fold: bool, room: &'b mut Buffer) -> Rows<&'b [u8]> {
        let left = self.call.operand(0);
        let (length, first) = (self.layout.depth * left.dtype.size(), self.left_rows.at(part.rows.start));
        let stored = || (&left.bytes[(first * self.blocks + part.slice) * length..], length * self.blocks);
        let Rows { bytes, stride, folding } = if let Some(image) = &self.image {
            let bytes = length / image.window.taps();
            let channels = part.slice * bytes..(part.slice + 1) * bytes;
            image.patches(part.rows.clone(), channels, |row| self.row_zero(row), may_fold, room)
        } else if left.dtype != DType::I8 && length.is_multiple_of(4) {
            return Rows { bytes: stored().0, stride: stored().1, folding: None };
        } else {
            let stride = length.next_multiple_of(4);
            let bytes = room.take::<u8>(part.rows.len() * stride);
            for row in 0..part.rows.len() {
                bytes[row * stride..][..length].copy_from_slice(&stored().0[row * stored().1..][..length]);
            }
            Rows { bytes, stride, folding: None }
        };
        if left.dtype == DType::I8 {
            bytes.iter_mut().for_each(|code| *code ^= 0x80);
        }
        Rows { bytes, stride, folding }
    }

    fn multiply(&self, part: &Part, packed: Packed, out: MatrixMut<f32>, [left_room, codings, room]: [&mut Buffer; 3]) {
        let (isa, dtype, height, depth) =
            (self.call.isa, self.call.operand(0).dtype, part.rows.len(), self.layout.depth);
        // Rows that are decoded or summed, or that go to AMX, must each be in one piece.
        let may_fold = self.image.is_some()
            && dtype != DType::E4M3
            && (dtype == DType::F32
                || dispatch!(isa, |simd| simd.block_height()) == 1 && self.column_zeros(part, room).is_none());
        let Rows { bytes, stride, folding } = self.left(part, may_fold, left_room);
        let (zeros, rest) = codings.take::<i32>(3 * height).split_at_mut(height);
        let (sums, scales) = rest.split_at_mut(height);
        let scales: &mut [f32] = cast_slice_mut(scales);
        let block = if self.blocks > 1 { part.slice } else { 0 };
        match &self.row_scales {
            Some((given, rows)) => rows.gather(&given[block..], part.rows.start, scales, |scale| scale),
            None => scales.fill(1.0),
        }
        let mut epilogue = Epilogue {
            row_scales: (dtype != DType::F32).then_some(scales),
            column_scales: self.epilogue.column_scales.map(|scales| &scales[block * self.layout.columns..]),
            bias: self.epilogue.bias.filter(|_| block == 0),
            accumulate: self.epilogue.accumulate || block > 0,
            residual: self.epilogue.residual.map(|residual| residual.rows(part.rows.clone())),
            ..self.epilogue
        };
        let (codes, columns) = (Matrix::strided(bytes, height, depth, stride), part.columns.clone());
        let left = match dtype {
            DType::F32 => Left::Floats(Matrix::strided(cast_slice(bytes), height, depth, stride / 4)),
            DType::E4M3 => {
                let (floats, plain) = (room.take::<f32>(height * depth), Affine { scale: 1.0, code: dtype.into() });
                (0..height)
                    .for_each(|row| codes::decode(isa, codes.row(row), plain, &mut floats[row * depth..][..depth]));
                Left::Floats(Matrix::new(floats, height, depth))
            }
            _ => {
                let flip = if dtype == DType::I8 { 0x80 } else { 0 };
                match &self.row_zeros {
                    Some((given, rows)) => rows.gather(given, part.rows.start, zeros, |zero| (zero ^ flip).into()),
                    None => zeros.fill(flip.into()),
                }
                epilogue.row_zeros = Some(zeros);
                if self.how.form == Form::Nibbles {
                    return Nibbles { layout: self.layout, cells: packed.cells }
                        .multiply(isa, codes, columns, &epilogue, out, room);
                }
                if let Some(column_zeros) = self.column_zeros(part, room) {
                    (0..height).for_each(|row| sums[row] = centred_sum(codes.row(row), zeros[row]));
                    epilogue.column_zeros = Some((column_zeros, sums));
                }
                Left::Codes(codes)
            }
        };
        gemm::multiply_folded(isa, (left, folding), packed, columns, &epilogue, out);
    }

    fn activate(&self, activation: Option<Unary>, row: &mut [f32]) {
        match activation {
            Some(activation) if self.coarse => coarse_unary(self.call.isa, activation, row),
            Some(activation) => f32::unary(self.call.isa, activation, row),
            None => {}
        }
    }
}

impl Producer for Product<'_> {
    fn block(&self, rows: Range<usize>, columns: Range<usize>, mut out: MatrixMut<f32>, scratch: &mut super::Scratch) {
        let (layout, Scratch { packed, left, codings, other }) = (self.layout, &mut scratch.product);
        let group_width = if let Form::Convolution(convolution) = self.how.form {
            layout.columns / convolution.groups
        } else {
            layout.columns
        };
        for block in 0..self.blocks {
            let matrix = rows.start / self.batch_rows + block;
            let packed = match self.call.weights {
                Some(cells) => Packed { layout, cells: &cells[block * layout.cells()..] },
                None => pack(
                    self.call.isa,
                    self.call.operand(1),
                    self.how.form,
                    self.right_matrices.at(matrix),
                    packed.take(layout.cells()),
                ),
            };
            for group in columns.start / group_width..columns.end.div_ceil(group_width) {
                let own = columns.start.max(group * group_width)..columns.end.min((group + 1) * group_width);
                let out = out.block(0..rows.len(), own.start - columns.start..own.end - columns.start);
                self.multiply(
                    &Part { rows: rows.clone(), columns: own, matrix, slice: group + block },
                    packed,
                    out,
                    [left, codings, other],
                );
            }
        }
    }

    fn row(&self, row: usize, first_column: usize, out: &mut [f32], _: &mut super::Scratch) {
        self.activate(self.activations[0], out);
        if let Some(residual) = self.residual {
            f32::binary(self.call.isa, Binary::Add, out, &residual.row(row)[first_column..]);
        }
        self.activate(self.activations[1], out);
    }
}

/// Whether a step with these weights can add to its residual where that lies.
pub(crate) fn adds_in_place(op: &Op, weights: &Type) -> bool {
    // Deeper float sums wait in the result between blocks of the summed axis.
    let depth = weights.fixed_shape().map(|shape| rows_of(&shape).0);
    let is_one_block =
        |how: &Linear| how.form != Form::Transposed && depth.is_some_and(|depth| depth <= FLOAT_DEPTH_BLOCK);
    matches!(op, Op::Linear(how) if adds_in_registers(how)
        && how.activation.is_none()
        && (weights.dtype.is_byte_integer() || is_one_block(how)))
}

fn adds_in_registers(how: &Linear) -> bool {
    !matches!(how.form, Form::Blocks | Form::Nibbles)
}

/// A product with no epilogue.
pub(super) fn plain(form: Form, call: &Call, results: &mut [Output], staging: &mut Buffer) -> Result<()> {
    let (how, keep_integers) = (Linear { form, ..Linear::default() }, results[0].dtype == DType::I32);
    let epilogue = Epilogue { keep_integers, ..Epilogue::default() };
    Product { epilogue, ..Product::new(call, &how, results[0].shape, [2, 3]) }.run(results, staging)
}

pub(super) fn linear(how: &Linear, call: &Call, results: &mut [Output], staging: &mut Buffer) -> Result<()> {
    let (shape, scale_axes) = (results[0].shape, if how.form == Form::Blocks { 2 } else { 1 });
    let per_row = |scales: TensorView| {
        Strided::spread(0, all_but(scales.shape, scale_axes), &strides_of(scales.shape), all_but(shape, 1))
    };
    let mut epilogue = Epilogue { column_scales: call.floats(6), bias: call.floats(2), ..Epilogue::default() };
    let floats = results[0].bytes.as_ref().map_or(0, |bytes| bytes.len());
    epilogue.is_cold = floats > call.team.threads() * COLD_BYTES;
    let (mut activations, mut residual) = ([how.activation, how.last_activation], call.operands[RESIDUAL].map(matrix));
    // As much as the order allows is done while the sums are in registers.
    if adds_in_registers(how) {
        epilogue.accumulate = call.holds_residual;
        epilogue.residual = residual.take_if(|_| how.activation.is_none());
        epilogue.relu = activations[usize::from(how.activation.is_none())]
            .take_if(|activation| *activation == Unary::Relu)
            .is_some();
    }
    let product = Product {
        row_scales: call.floats(4).zip(call.operands[4].map(per_row)),
        epilogue,
        activations,
        // Only qfuse's own rounding sees these floats.
        coarse: matches!(how.ending, Some(Ending::PerToken | Ending::Rotated)) && results[0].bytes.is_none(),
        residual,
        ..Product::new(call, how, shape, [5, 7])
    };
    product.run(results, staging)
}
