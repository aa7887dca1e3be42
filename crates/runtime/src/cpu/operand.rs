//! Finds each head of an operand by stride, with no transposes.

use super::Call;
use super::strided::{Strided, strides_of};
use bytemuck::cast_slice;
use qfuse_ir::{TensorView, fused::View};
use qfuse_kernels::attention::Plane;
use qfuse_kernels::{Buffer, Isa, Matrix};
use qfuse_simd::dispatch;
use smallvec::SmallVec;

/// The matrices in the last two axes of an operand.
pub(super) struct Operand<'a> {
    bytes: &'a [u8],
    /// From a head, counted over the whole batch, to its first element.
    pub heads: Strided,
    pub sizes: [usize; 2],
    pub strides: [usize; 2],
}

impl<'a> Operand<'a> {
    pub fn new(call: &Call<'a>, operand: usize, view: Option<&View>, batch: &[usize]) -> Self {
        Self::of(call.operand(operand), (call.capacity)(operand), view, batch)
    }

    /// Each head has room for `capacity` tokens, if that is given.
    pub fn of(source: TensorView<'a>, capacity: Option<usize>, view: Option<&View>, batch: &[usize]) -> Self {
        let (mut shape, mut stored): (SmallVec<[usize; 5]>, SmallVec<[usize; 5]>) =
            (source.shape.into(), source.shape.into());
        if let Some(capacity) = capacity {
            stored[shape.len() - 2] = capacity;
        }
        let mut strides = strides_of(&stored);
        if let Some(view) = view {
            shape = view.arrange(&shape, |heads| [heads.count, heads.width]);
            strides = view.arrange(&strides, |heads| [heads.width as isize, 1]);
        }
        while shape.len() < 2 {
            shape.insert(0, 1);
            strides.insert(0, 0);
        }
        let (leading, first) =
            (shape.len() - 2, view.and_then(|view| view.heads).map_or(0, |heads| heads.first_column));
        let heads = match (view.map_or(1, |view| view.group), batch.split_last()) {
            // The heads of a group are one more axis, along which nothing moves.
            (group @ 2.., Some((heads, outer))) => {
                let shape: SmallVec<[usize; 5]> = shape[..leading].iter().copied().chain([1]).collect();
                let batch: SmallVec<[usize; 5]> = outer.iter().copied().chain([heads / group, group]).collect();
                Strided::spread(first, &shape, &strides, &batch)
            }
            _ => Strided::spread(first, &shape[..leading], &strides, batch),
        };
        Self {
            bytes: source.bytes,
            heads,
            sizes: [shape[leading], shape[leading + 1]],
            strides: [strides[leading] as usize, strides[leading + 1] as usize],
        }
    }

    pub fn tokens(&self) -> usize {
        self.sizes[0]
    }

    pub fn start(&self, head: usize) -> &'a [f32] {
        cast_slice(self.bytes).get(self.heads.at(head)..).unwrap_or_default()
    }

    /// One head of a boolean mask, as what is added to the scores. `room` may hold it already.
    pub fn additive<'b>(&self, isa: Isa, head: usize, is_held: bool, room: &'b mut Buffer) -> &'b [f32] {
        let (start, values) = (self.heads.at(head), room.take(self.sizes[0] * self.sizes[1]));
        if !is_held {
            dispatch!(isa, |_simd| for (value, &shown) in values.iter_mut().zip(&self.bytes[start..]) {
                *value = if shown != 0 { 0.0 } else { f32::NEG_INFINITY };
            });
        }
        values
    }

    /// The `values` of one head of a mask or a scale, with the rows along `axis`.
    pub fn plane<'b>(&self, values: &'b [f32], axis: usize) -> Plane<'b> {
        let stride = |axis: usize| if self.sizes[axis] == 1 { 0 } else { self.strides[axis] };
        Plane { values, row_stride: stride(axis), column_stride: stride(1 - axis) }
    }

    /// One head, with the rows along `axis`.
    pub fn matrix(&self, head: usize, axis: usize) -> Matrix<'a, f32> {
        Matrix::strided(self.start(head), self.sizes[axis], self.sizes[1 - axis], self.strides[axis])
    }
}
