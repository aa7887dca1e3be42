//! Constants as the kernels read them. Each is a recipe, so that lowering touches no data and the card gets one copy.

use crate::array::ALIGNMENT;
use qfuse_ir::{DType, NIBBLE_GROUP, Tensor, f16};
use rayon::prelude::*;
use std::borrow::Cow;

/// The right operand of a product.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Matrix {
    pub tensor: Tensor,
    /// Whether it has a row for each column of the result.
    pub transposed: bool,
    /// Those of 4-bit weights, which the card holds in 8 bits.
    pub multipliers: Option<Tensor>,
    /// What the card holds.
    pub dtype: DType,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Weight {
    Plain(Tensor),
    /// An aligned row for each column of the result.
    Rows(Matrix),
    /// The sum of each of those, in `i32`.
    Sums(Matrix),
}

/// Rows that one task transposes, so that it reads whole cache lines.
const BAND: usize = 64;

impl Matrix {
    /// The columns of the result, and the length of the summed axis.
    pub fn shape(&self) -> [usize; 2] {
        let shape = self.tensor.shape();
        if self.transposed { [shape[0], shape[1]] } else { [shape[1], shape[0]] }
    }

    /// Elements from one row to the next.
    pub fn pitch(&self) -> usize {
        self.shape()[1].max(1).next_multiple_of(ALIGNMENT / self.dtype.size())
    }

    /// `convert` also gets the element's column and its place along the summed axis.
    fn arranged<S: bytemuck::Pod + Sync, T: bytemuck::Pod>(
        &self,
        convert: impl Fn(S, usize, usize) -> T + Sync,
    ) -> Vec<u8> {
        let ([columns, depth], source) = (self.shape(), bytemuck::cast_slice::<u8, S>(self.tensor.bytes()));
        let (pitch, strides) = (self.pitch() * size_of::<T>(), if self.transposed { [depth, 1] } else { [1, columns] });
        let mut rows = vec![0; columns * pitch];
        rows.par_chunks_mut(BAND * pitch).enumerate().for_each(|(band, rows)| {
            for at in 0..depth {
                for (column, row) in (band * BAND..).zip(rows.chunks_exact_mut(pitch)) {
                    let element = convert(source[column * strides[0] + at * strides[1]], column, at);
                    row[at * size_of::<T>()..][..size_of::<T>()].copy_from_slice(bytemuck::bytes_of(&element));
                }
            }
        });
        rows
    }

    fn rows(&self) -> Vec<u8> {
        let columns = self.shape()[0];
        match (self.dtype, self.multipliers.as_ref().map(Tensor::bytes)) {
            (_, Some(multipliers)) => self
                .arranged(|code: u8, column, at| code.wrapping_mul(multipliers[at / NIBBLE_GROUP * columns + column])),
            (DType::F32, _) => self.arranged(|weight: f32, _, _| weight),
            (DType::F16, _) => self.arranged(|weight: f32, _, _| f16::from_f32(weight)),
            _ => self.arranged(|code: u8, _, _| code),
        }
    }
}

impl Weight {
    pub fn bytes(&self) -> Cow<'_, [u8]> {
        match self {
            Self::Plain(tensor) => tensor.bytes().into(),
            Self::Rows(matrix) => matrix.rows().into(),
            Self::Sums(matrix) => {
                let value =
                    |&code: &u8| if matrix.dtype == DType::U8 { i32::from(code) } else { i32::from(code as i8) };
                let sum = |row: &[u8]| row.iter().map(value).fold(0, i32::wrapping_add).to_ne_bytes();
                matrix.rows().chunks_exact(matrix.pitch()).flat_map(sum).collect()
            }
        }
    }

    /// Lets the host forget a mapped file's pages, once the card has them.
    pub fn release_pages(&self) {
        let (Self::Plain(tensor) | Self::Rows(Matrix { tensor, .. }) | Self::Sums(Matrix { tensor, .. })) = self;
        tensor.release_pages();
    }
}
