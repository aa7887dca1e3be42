//! Matrix products and convolutions, plain or as a `Linear`.

use super::Lowering;
use super::elementwise::function;
use crate::array::{ALIGNMENT, Array, Memory};
use crate::launch::Launch;
use crate::weights::{Matrix, Weight};
use anyhow::{Context, Result};
use qfuse_ir::fused::{Form, Linear};
use qfuse_ir::window::{Slide, Window};
use qfuse_ir::{DType, Op, Reduction, Unary};

/// `out = a · wᵀ`, for operands `[matrices, rows, depth]` whose rows are aligned.
pub(super) struct Product {
    pub a: Array,
    pub w: Array,
    pub out: Array,
    /// Whether the matrices lie side by side in the result, and not one after another.
    pub grouped: bool,
    /// Whether the weights and all that belongs to a column can be read before the previous kernel has ended.
    pub constant_columns: bool,
    pub has_activation: bool,
}

impl Lowering<'_> {
    /// The last axis of an array as aligned rows of some matrices.
    fn matrices(&mut self, array: &Array, matrices: usize, dtype: DType) -> Result<Array> {
        let (rows, depth) = (array.leading(1).iter().product::<usize>() / matrices, array.size(1));
        let pitch = depth.next_multiple_of(ALIGNMENT / dtype.size());
        let is_ready = array.is_dense() && array.dtype == dtype && pitch == depth;
        let stored = if is_ready { array.clone() } else { self.padded_copy(array, dtype)? };
        Ok(stored.reshaped(&[matrices, rows, pitch]).sliced(2, 0, depth, 1))
    }

    fn sums_of(&mut self, matrices: &Array) -> Result<Array> {
        let (count, pitch) = (matrices.size(3) * matrices.size(2), matrices.strides[1] as usize);
        let sums = self.scratch(DType::I32, &[count])?;
        self.reduce(Reduction::Sum, &matrices.reshaped(&[count, pitch, 1]).sliced(1, 0, matrices.size(1), 1), &sums);
        Ok(sums)
    }

    /// A scale or zero point as a list, and how many neighbouring rows share an entry of it.
    fn by_row(&mut self, array: Option<Array>, rows: &[usize]) -> Result<(Option<Array>, usize)> {
        let Some(array) = array else { return Ok((None, 1)) };
        let spread = array.broadcast(&[rows, &[1]].concat());
        let varying = spread.strides.iter().rposition(|&stride| stride != 0).map_or(0, |axis| axis + 1);
        let distinct = (varying..rows.len()).fold(spread, |array, axis| array.sliced(axis, 0, 1, 1));
        Ok((Some(self.dense(&distinct, array.dtype)?), rows[varying..].iter().product()))
    }

    /// Blocks with scales of their own are multiplied as floats.
    fn dequantized_blocks(&mut self, dtype: DType) -> Result<[Array; 2]> {
        let (x, w) = (self.operand(0), self.operand(1));
        let (depth, columns) = (w.size(3) * w.size(2), w.size(1));
        let (rows, weights) = (self.scratch(dtype, &x.shape)?, self.scratch(dtype, &[columns, w.size(3), w.size(2)])?);
        self.dequantize(&rows, [Some(&x), self.optional(4).as_ref(), None]);
        self.dequantize(
            &weights.permuted(&[1, 2, 0]),
            [Some(&w), self.optional(6).as_ref(), self.optional(7).as_ref()],
        );
        Ok([rows.reshaped(&[x.leading(2), &[depth]].concat()), weights.reshaped(&[columns, depth]).transposed()])
    }

    pub(super) fn product(&mut self, op: &Op) -> Result<()> {
        let (how, is_layer) = match op {
            Op::Linear(how) => (how.clone(), true),
            Op::Convolve(convolution) => (Linear { form: Form::Convolution(*convolution), ..Linear::default() }, false),
            _ => (Linear::default(), false),
        };
        let float = self.cuda.precision(self.graph, self.node).unwrap_or(DType::F32);
        let of_layer = |index| self.optional(index).filter(|_| is_layer);
        let [bias, residual, mut row_scales, mut column_scales] = [2, 3, 4, 6].map(of_layer);
        let [mut row_zeros, mut column_zeros] =
            if is_layer { [5, 7] } else { [2, 3] }.map(|index| self.optional(index));
        let [mut x, mut w] = [self.operand(0), self.operand(1)];
        if how.form == Form::Blocks {
            [x, w] = self.dequantized_blocks(float)?;
            (row_scales, column_scales, column_zeros) = (None, None, None);
        }
        let multipliers = column_zeros.take_if(|_| how.form == Form::Nibbles);
        let multipliers =
            multipliers.map(|array| array.tensor().cloned().context("4-bit weights must be constant")).transpose()?;
        for zeros in [&mut row_zeros, &mut column_zeros] {
            zeros.take_if(|zeros| zeros.tensor().is_some_and(|zeros| zeros.bytes().iter().all(|&byte| byte == 0)));
        }
        let [left, right] = [&x, &w].map(|array| match array.dtype {
            DType::I4 => DType::I8,
            dtype if dtype.size() == 1 => dtype,
            _ => float,
        });

        let written = self.written()?;
        let out = written.array.clone();
        let (row_scales, rows_per_scale) = self.by_row(row_scales, out.leading(1))?;
        let (row_zeros, rows_per_zero) = self.by_row(row_zeros, out.leading(1))?;
        let batch = if w.rank() > 2 { out.leading(2) } else { &[] };
        let a = match how.form {
            Form::Convolution(convolution)
                if convolution.groups > 1 || convolution.window != Window([Slide::NONE; 2]) =>
            {
                let image = self.dense(&x, left)?;
                self.patches(convolution, &image, (row_zeros.as_ref(), rows_per_zero), &out.shape)?
            }
            _ => self.matrices(&x.broadcast(&[out.leading(1), &[x.size(1)]].concat()), batch.iter().product(), left)?,
        };
        let (matrices, transposed) = (a.size(3), how.form == Form::Transposed);
        let is_as_stored =
            |tensor: &&qfuse_ir::Tensor| w.rank() == 2 && tensor.shape() == w.shape && !w.dtype.is_half();
        let (w, column_sums) = match w.tensor().filter(is_as_stored).cloned() {
            Some(tensor) => {
                let matrix = Matrix { tensor, transposed, multipliers, dtype: right };
                let ([columns, depth], pitch) = (matrix.shape(), matrix.pitch());
                let sums = Array::new(Memory::Weight(Weight::Sums(matrix.clone())), DType::I32, &[columns]);
                let rows =
                    Array::new(Memory::Weight(Weight::Rows(matrix)), right, &[matrices, columns / matrices, pitch]);
                (rows.sliced(2, 0, depth, 1), row_zeros.is_some().then_some(sums))
            }
            None => {
                anyhow::ensure!(multipliers.is_none(), "4-bit weights must be constant");
                let rows = if transposed { w } else { w.transposed() };
                let rows =
                    self.matrices(&rows.broadcast(&[batch, &[rows.size(2), rows.size(1)]].concat()), matrices, right)?;
                let sums = row_zeros.is_some().then(|| self.sums_of(&rows)).transpose()?;
                (rows, sums)
            }
        };
        let by_column = |zeros: Array| self.dense(&zeros.broadcast(&[batch, &[1, out.size(1)]].concat()), zeros.dtype);
        let column_zeros = column_zeros.map(by_column).transpose()?;
        let row_sums = column_zeros.is_some().then(|| self.sums_of(&a)).transpose()?;

        // Only qfuse's own rounding sees the floats under its endings.
        let is_coarse = matches!(out.dtype, DType::BF16 | DType::E4M3) && self.has_own_ending(self.node);
        let name = |activation: Option<Unary>| match activation {
            Some(Unary::Gelu) if is_coarse => function("coarse-gelu"),
            Some(Unary::GeluTanh) => function("fast-gelu-tanh"),
            Some(Unary::Silu) => function("fast-silu"),
            activation => function(activation.map_or("none", Into::into)),
        };

        let per_column = [
            ("column_scales", &column_scales),
            ("bias", &bias),
            ("column_sums", &column_sums),
            ("column_zeros", &column_zeros),
        ];
        let per_row =
            [("row_scales", &row_scales), ("row_zeros", &row_zeros), ("row_sums", &row_sums), ("residual", &residual)];
        let constant_columns =
            w.is_constant() && per_column.iter().flat_map(|(_, array)| *array).all(Array::is_constant);
        let grouped = batch.is_empty() && matrices > 1;
        let product = Product { a, w, out, grouped, constant_columns, has_activation: how.activation.is_some() };
        let Product { a, w, out, .. } = &product;
        let pointer = |launch: Launch, (name, array): &(&str, &Option<Array>)| launch.pointer(name, array.as_ref());
        let launch = per_column
            .iter()
            .chain(&per_row)
            .fold(self.tiled(&product), pointer)
            .alias("A", left)
            .define("ACTIVATION", name(how.activation))
            .define("LAST_ACTIVATION", name(how.last_activation))
            .constant("WHOLE", w.size(2) % 8 == 0)
            .pointer("out", out)
            .int("rows", a.size(2))
            .int("columns", w.size(2))
            .int("depth", a.size(1))
            .int("rows_per_scale", rows_per_scale)
            .int("rows_per_zero", rows_per_zero)
            .float("code_gain", written.code_gain.unwrap_or(1.0));
        self.push(launch);
        self.finish(&written)
    }
}
