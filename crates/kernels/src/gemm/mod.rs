//! Matrix products in f32 and in 8-bit integers, against a right operand that is packed beforehand.
//!
//! Both work on 32-bit cells: one `f32`, or four bytes that follow each other along the summed axis.

mod pack;
mod tile;

pub use pack::{Layout, Packed};

use crate::{Isa, Matrix, MatrixMut};
use qfuse_simd::{Simd, dispatch};
use std::ops::Range;
use tile::Panel;

/// Blocks of columns that start at a multiple of this are made of whole tiles on every instruction set.
pub const COLUMN_GRAIN: usize = 48;
/// The same for rows.
pub const ROW_GRAIN: usize = 8;
/// Float products go through the summed axis in blocks this long, so that both operands stay in cache.
const FLOAT_DEPTH_BLOCK: usize = 768;

#[derive(Clone, Copy)]
pub enum Left<'a> {
    Floats(Matrix<'a, f32>),
    /// Unsigned codes. Every row must be readable up to a multiple of four bytes; what lies there is ignored.
    Codes(Matrix<'a, u8>),
}

/// What happens to the sums while they are in registers, in the order of the fields.
/// Row entries count from the left operand's first row, column entries from the packed matrix's first column.
#[derive(Clone, Copy, Default)]
pub struct Epilogue<'a> {
    /// The zero point of each row of codes.
    pub row_zeros: Option<&'a [i32]>,
    /// The zero point of each packed column, with each row's [`centred_sum`].
    pub column_zeros: Option<(&'a [i32], &'a [i32])>,
    /// Stops here and stores the bits of the `i32` sums.
    pub keep_integers: bool,
    pub row_scales: Option<&'a [f32]>,
    pub column_scales: Option<&'a [f32]>,
    pub bias: Option<&'a [f32]>,
}

/// The sum of a row of codes, less its zero point each.
#[inline(always)]
pub fn centred_sum(codes: &[u8], zero: i32) -> i32 {
    codes.iter().fold(0, |sum: i32, &code| sum.wrapping_add(i32::from(code) - zero))
}

/// Multiplies `left` by some `columns` of `right`, which must start at a multiple of the lane count.
pub fn multiply(isa: Isa, left: Left, right: Packed, columns: Range<usize>, epilogue: &Epilogue, out: MatrixMut<f32>) {
    dispatch!(isa, |simd| multiply_with(simd, left, right, columns, epilogue, out))
}

#[inline(always)]
pub(crate) fn multiply_with<S: Simd>(
    simd: S,
    left: Left,
    right: Packed,
    columns: Range<usize>,
    epilogue: &Epilogue,
    mut out: MatrixMut<f32>,
) {
    let steps = right.layout.steps();
    let (block, widest) = match left {
        Left::Floats(_) => (steps.div_ceil(steps.div_ceil(FLOAT_DEPTH_BLOCK).max(1)), 3),
        // Without a byte dot product, widening the operands takes registers from the tile.
        Left::Codes(_) => (steps, if S::REGISTERS >= 32 { 3 } else { 2 }),
    };
    let mut first_step = 0;
    loop {
        let steps_here = first_step..steps.min(first_step + block);
        let mut start = columns.start;
        while start < columns.end {
            let strips = match (columns.end - start).div_ceil(S::LANES) {
                4 => 2,
                strips => strips.min(widest),
            };
            let end = columns.end.min(start + strips * S::LANES);
            let out = out.block(0..out.rows(), start - columns.start..end - columns.start);
            Panel::new::<S>(left, right, steps_here.clone(), start..end, epilogue, out).run(simd);
            start = end;
        }
        first_step = steps_here.end;
        if first_step == steps {
            return;
        }
    }
}
