//! Makes operands ready under static scales.

use super::tiled::{Coded, Line, Scheme};
use super::{Plane, blocks::Scratch, weights::Rounding};
use crate::{Isa, Matrix, codes, gemm::Cell};
use qfuse_scalar::{Code, DType};
use qfuse_simd::dispatch;

/// Rounds `source / scales` to the values of `code`, and multiplies by the scales again if they must be `applied` here.
fn rounded<'a>(
    isa: Isa,
    source: Matrix<f32>,
    code: Code,
    scales: Plane,
    applied: bool,
    room: &'a mut Scratch,
) -> Matrix<'a, f32> {
    let (width, out) = (source.columns, room.values.take::<f32>(source.rows * source.columns));
    dispatch!(isa, |_simd| {
        for (token, out) in out.chunks_exact_mut(width.max(1)).enumerate() {
            let pairs = out.iter_mut().zip(source.row(token));
            if scales.column_stride == 0 {
                let scale = scales.at(token, 0);
                pairs.for_each(|(out, value)| *out = value / scale);
            } else {
                pairs.enumerate().for_each(|(channel, (out, value))| *out = value / scales.at(token, channel));
            }
        }
    });
    codes::round(isa, code, out);
    if applied {
        out.iter_mut().enumerate().for_each(|(index, value)| *value *= scales.at(index / width, index % width));
    }
    Matrix::new(out, source.rows, width)
}

pub(super) fn prepare<'a>(
    isa: Isa,
    operands: [Matrix<f32>; 3],
    codes: [Code; 4],
    scales: [Plane<'a>; 4],
    [queries, keys, values]: &'a mut [Scratch; 3],
) -> ([Matrix<'a, f32>; 3], Scheme<'a>) {
    // A scale that varies along the summed axis cannot wait until after the product.
    let applied = [scales[0].column_stride, scales[1].column_stride, scales[2].row_stride, scales[3].column_stride]
        .map(|stride| stride != 0);
    let cell = match () {
        () if applied.contains(&true) => Cell::Float,
        () if codes.iter().all(|code| code.dtype.is_integer()) => Cell::Bytes,
        () => Cell::Halves,
    };
    let zero = |index: usize, signed: bool| {
        codes[index].zero + 128 * (i32::from(codes[index].dtype == DType::I8) - i32::from(signed))
    };
    let line = |index: usize, stride: usize| {
        if applied[index] { Line::ONE } else { Line { scales: scales[index].values, stride, block: 1 } }
    };
    let coded = Coded {
        cell,
        zeros: if cell == Cell::Bytes {
            [zero(0, false), zero(1, true), zero(2, true), zero(3, false)]
        } else {
            [0; 4]
        },
        query_scales: line(0, scales[0].row_stride),
        key_scales: line(1, scales[1].row_stride),
        channel_scales: line(2, scales[2].column_stride),
        value_scales: Line::ONE,
        rounding: Rounding::AfterNormalising(codes[3], scales[3]),
    };
    let each = |index: usize, room| rounded(isa, operands[index], codes[index], scales[index], applied[index], room);
    ([each(0, queries), each(1, keys), each(2, values)], Scheme::Coded(coded))
}
