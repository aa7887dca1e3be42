//! The CPU back end: cuts each operator into tasks and hands them to the kernels.

mod attention;
mod cuts;
mod elementwise;
mod ending;
mod heads;
mod movement;
mod norm;
mod operand;
mod patches;
mod pool;
mod product;
mod quantizer;
mod strided;
mod team;
mod tiling;
mod weights;
mod window;
mod work;

pub(crate) use movement::{BYTES_PER_CYCLE, Indices};
pub(crate) use product::{RESIDUAL, adds_in_place};
pub use strided::strides_of;
pub(crate) use team::{Team, Threads};
pub(crate) use weights::Weights;
pub(crate) use work::multiply_adds;
pub use work::peak_rate;

use crate::{Isa, packing::Spans};
use anyhow::{Context, Result};
use bytemuck::{Pod, cast_slice, cast_slice_mut};
use qfuse_ir::fused::{Ending, Form};
use qfuse_ir::{DType, Element, Op, Step, TensorView, with_element};
use qfuse_kernels::{Buffer, Matrix, MatrixMut};

/// What a step has to work with. Shape inference has checked that its operands fit each other.
pub(crate) struct Call<'a> {
    pub isa: Isa,
    pub team: &'a Team,
    pub operands: &'a [Option<TensorView<'a>>],
    /// Operand 1 of a product or the first table of a lookup, where it is a constant that was packed at load.
    pub weights: Option<&'a [u32]>,
    /// Whether the first result starts out as the step's residual, which is then absent from the operands.
    pub holds_residual: bool,
    /// For an operand that lies in a cache, the number of tokens that each head has room for.
    pub capacity: &'a (dyn Fn(usize) -> Option<usize> + Sync),
    /// For an attention's keys and values, a tensor with the same first tokens that is more likely to be in cache.
    pub pasts: [Option<TensorView<'a>>; 2],
    /// For an attention whose keys and values are packed, where each sequence lies, and whether its queries are too.
    pub spans: Option<(&'a Spans, bool)>,
    pub symbols: &'a (dyn Fn(&str) -> Option<i64> + Sync),
}

pub(crate) struct Output<'a> {
    pub dtype: DType,
    pub shape: &'a [usize],
    /// `None` for a result that nothing reads.
    pub bytes: Option<&'a mut [u8]>,
}

/// Memory that belongs to one thread.
#[derive(Default)]
pub(crate) struct Scratch {
    attention: attention::Scratch,
    product: product::Scratch,
    terms: Buffer,
}

impl<'a> Call<'a> {
    fn operand(&self, index: usize) -> TensorView<'a> {
        self.operands[index].expect("the verifier requires this operand")
    }

    fn floats(&self, index: usize) -> Option<&'a [f32]> {
        self.operands[index].map(|view| cast_slice(view.bytes))
    }
}

/// The number of rows along the last axis, and their length.
fn rows_of(shape: &[usize]) -> (usize, usize) {
    shape.split_last().map_or((1, 1), |(width, leading)| (leading.iter().product(), *width))
}

fn matrix<T: Pod>(view: TensorView<'_>) -> Matrix<'_, T> {
    let (rows, width) = rows_of(view.shape);
    Matrix::new(cast_slice(view.bytes), rows, width)
}

pub(crate) fn integer_at(view: TensorView, index: usize) -> i64 {
    with_element!(view.dtype, |T| cast_slice::<u8, T>(view.bytes)[index].to_i64())
}

impl Output<'_> {
    fn data(&mut self) -> &mut [u8] {
        self.bytes.as_deref_mut().expect("the plan places this result")
    }

    fn matrix<T: Pod>(&mut self) -> Option<MatrixMut<'_, T>> {
        let (rows, width) = rows_of(self.shape);
        Some(MatrixMut::new(cast_slice_mut(self.bytes.as_deref_mut()?), rows, width))
    }

    /// The rows as bytes.
    fn byte_rows(&mut self) -> Option<MatrixMut<'_, u8>> {
        let (rows, width) = rows_of(self.shape);
        Some(MatrixMut::new(self.bytes.as_deref_mut()?, rows, width * self.dtype.size()))
    }

    fn fill_integers(&mut self, element: impl Fn(usize) -> Option<i64>) -> Result<()> {
        with_element!(self.dtype, |T| {
            for (index, out) in cast_slice_mut::<u8, T>(self.data()).iter_mut().enumerate() {
                *out = T::from_i64(element(index).context("a size cannot be computed")?);
            }
        });
        Ok(())
    }
}

pub(crate) fn execute(op: &Op, call: &Call, results: &mut [Output], staging: &mut Buffer) -> Result<()> {
    if results.iter().all(|result| result.shape.contains(&0)) {
        return Ok(());
    }
    let out = &mut results[0];
    match op {
        Op::Input(_) | Op::Constant(_) | Op::Reshape | Op::If(_) | Op::Loop { .. } | Op::Foreign(_) => {
            unreachable!("the workspace handles {op:?}")
        }
        Op::Sizes(sizes) => out.fill_integers(|index| sizes.elements[index].evaluate(&call.symbols))?,
        Op::Shape => out.fill_integers(|axis| Some(call.operand(0).shape[axis] as i64))?,
        Op::Range => {
            let [start, delta] = [0, 2].map(|index| integer_at(call.operand(index), 0));
            out.fill_integers(|index| Some(start.wrapping_add(delta.wrapping_mul(index as i64))))?;
        }
        Op::Expand => movement::expand(call, out),
        Op::Transpose(order) => movement::transpose(call, order, out),
        Op::Slice { axis, step } => movement::slice(call, *axis, *step, out),
        Op::Concat(axis) => movement::concat(call, *axis, out),
        Op::Gather(axis) => movement::gather(call, *axis, out)?,
        Op::Cast(to) if to.is_float() && call.operand(0).dtype == DType::U64 => {
            elementwise::chain(call, &[], DType::F64, out)
        }
        Op::Cast(_) => elementwise::chain(call, &[], call.operand(0).dtype, out),
        Op::Unary(op) => elementwise::chain(call, &[Step::Unary(*op)], call.operand(0).dtype, out),
        Op::Binary(op) => elementwise::binary(call, *op, out)?,
        Op::Where => elementwise::chain(call, &[Step::Select], out.dtype, out),
        Op::Chain(steps) => elementwise::chain(call, steps, DType::F32, out),
        Op::Reduce { reduction, axes } => elementwise::reduce(call, *reduction, axes.clone(), out),
        Op::Dequantize => elementwise::dequantize(call, out),
        Op::Quantize(dtype) if quantizer::has_one_coding(call, *dtype) => {
            quantizer::alone(call, Ending::Static(*dtype), results, staging)
        }
        Op::Quantize(_) => elementwise::quantize(call, out),
        Op::DynamicQuantize => quantizer::alone(call, Ending::Dynamic, results, staging),
        Op::QuantizeTokens => quantizer::alone(call, Ending::PerToken, results, staging),
        Op::QuantizeRotated => quantizer::alone(call, Ending::Rotated, results, staging),
        Op::QuantizeSymmetric => quantizer::alone(call, Ending::Symmetric, results, staging),
        Op::QuantizeFp8 => quantizer::alone(call, Ending::Fp8, results, staging),
        Op::TwinNorm(how) => norm::twin(how, call, results)?,
        Op::Softmax => norm::softmax(call, out),
        Op::Normalize { .. } | Op::Norm(_) | Op::Embed(_) | Op::Lookup => norm::rows(op, call, results, staging)?,
        Op::Matmul | Op::MatmulInteger => product::plain(Form::Matrix, call, results, staging)?,
        Op::Convolve(how) => product::plain(Form::Convolution(*how), call, results, staging)?,
        Op::Pool { window, pooling } => pool::pool(call, *window, *pooling, out),
        Op::Heads(view) => heads::heads(view, call, out),
        Op::Linear(how) => product::linear(how, call, results, staging)?,
        Op::Attention(how) => attention::attend(how, call, results, staging)?,
    }
    Ok(())
}
