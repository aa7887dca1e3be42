//! The quantizers that can end an operator, and each as an operator of its own.

use super::cuts::Cuts;
use super::ending::{RowBytes, groups, outgrows_caches};
use super::{Call, Output, Scratch, integer_at, matrix};
use bytemuck::{cast_slice, cast_slice_mut};
use qfuse_ir::fused::Ending;
use qfuse_ir::{Affine, Code, DType, ROTATION_BLOCK, TensorView};
use qfuse_kernels::quantize::{self, Extent, Mixing, Peaks, ROTATION_GAIN};
use qfuse_kernels::{Buffer, Isa, Matrix, MatrixMut, Traffic, codes, group};
use std::sync::{Mutex, PoisonError};

#[derive(Clone, Copy)]
pub(super) enum Quantizer<'a> {
    PerToken(Mixing<'a>),
    Symmetric { smoothing: Option<&'a [f32]> },
    Fp8,
    Coded(Affine),
}

/// Codes, and each row's scale and zero point where rows have their own.
pub(super) type Codes<'a> = (MatrixMut<'a, u8>, (Option<MatrixMut<'a, f32>>, Option<MatrixMut<'a, u8>>));

impl<'a> Quantizer<'a> {
    /// `None` for a dynamic ending, whose coding is known only when all rows are.
    pub fn new(ending: Ending, operands: &[Option<TensorView<'a>>]) -> Option<Self> {
        let floats = || operands[0].map(|view| cast_slice::<u8, f32>(view.bytes));
        match ending {
            Ending::PerToken | Ending::Rotated => {
                Some(Self::PerToken(Mixing { smoothing: floats(), rotates: ending == Ending::Rotated }))
            }
            Ending::Symmetric => Some(Self::Symmetric { smoothing: floats() }),
            Ending::Fp8 => Some(Self::Fp8),
            Ending::Static(dtype) => {
                let zero = operands[1].map_or(0, |zero| integer_at(zero, 0) as i32);
                Some(Self::Coded(Affine { scale: floats()?[0], code: Code { dtype, zero } }))
            }
            Ending::Dynamic => None,
        }
    }

    pub fn outputs<'b>(self, results: &'b mut [Output]) -> Option<Codes<'b>> {
        let count = if let Self::Coded(_) = self { 1 } else { results.len() };
        let mut results = results[..count].iter_mut();
        Some((
            results.next()?.matrix()?,
            (results.next().and_then(Output::matrix), results.next().and_then(Output::matrix)),
        ))
    }

    /// Quantizes a group of rows into those of `out` from `first` on.
    pub fn rows(
        self,
        isa: Isa,
        values: Matrix<f32>,
        out: &mut Codes,
        first: usize,
        traffic: Traffic,
        scratch: &mut Scratch,
    ) {
        let rows = first..first + values.rows;
        let mut codes = out.0.rows_mut(rows.clone());
        match (self, &mut out.1) {
            (Self::PerToken(mixing), (Some(scales), Some(zeros))) => {
                let codings = quantize::per_token(isa, values, mixing, codes, &mut scratch.terms);
                for (index, row) in rows.enumerate() {
                    (scales.row(row)[0], zeros.row(row)[0]) = (codings.scales[index], codings.zeros[index] as u8);
                }
            }
            (Self::Symmetric { smoothing }, (Some(scales), _)) => {
                quantize::symmetric(
                    isa,
                    values,
                    Peaks::AfterSmoothing(smoothing),
                    (codes, scales.rows_mut(rows)),
                    traffic,
                );
            }
            (Self::Fp8, (Some(scales), _)) => {
                for (index, row) in rows.enumerate() {
                    scales.row(row)[0] = codes::encode_token(isa, values.row(index), codes.row(index));
                }
            }
            (Self::Coded(coding), _) => {
                (0..values.rows).for_each(|row| codes::encode(isa, values.row(row), coding, codes.row(row)))
            }
            _ => unreachable!("the plan places scales and zero points"),
        }
    }
}

fn row_grid(call: &Call, values: Matrix<f32>) -> (Cuts, Cuts) {
    let tasks = call.team.tasks_for(values.rows * (values.columns / 4 + 50));
    (Cuts::new(values.rows, tasks, 1), Cuts::whole_rows())
}

pub(super) fn widen(extent: &Mutex<Extent>, by: Extent) {
    let mut extent = extent.lock().unwrap_or_else(PoisonError::into_inner);
    *extent = extent.union(by);
}

/// Quantizes floats that are all there. `extent` is theirs, where the ending is dynamic.
pub(super) fn second_pass(
    call: &Call,
    values: Matrix<f32>,
    quantizer: Option<Quantizer>,
    extent: Mutex<Extent>,
    results: &mut [Output],
) {
    let quantizer = quantizer.unwrap_or_else(|| {
        let coding = extent.into_inner().unwrap_or_else(PoisonError::into_inner).coding();
        (cast_slice_mut(results[1].data())[0], results[2].data()[0]) = (coding.scale, coding.code.zero as u8);
        Quantizer::Coded(coding)
    });
    let streams = outgrows_caches(call, results);
    // The cache must also hold the next group.
    let size = group::rows_for(2 * values.columns);
    let mut codes = quantizer.outputs(results).expect("the plan places codes");
    call.team.blocks(&mut codes, row_grid(call, values), |rows, _, mut codes, local| {
        for group in groups(rows.len(), size) {
            let own = rows.start + group.start..rows.start + group.end;
            let ahead: RowBytes = (own.end..rows.end).take(size).map(|row| cast_slice(values.row(row))).collect();
            let traffic = Traffic::new(&ahead, streams);
            quantizer.rows(call.isa, values.rows(own), &mut codes, group.start, traffic, &mut local.scratch);
        }
    });
}

/// Whether a `Quantize` is one that an ending can do.
pub(super) fn has_one_coding(call: &Call, dtype: DType) -> bool {
    let is_plain = dtype.is_byte_integer() || dtype.is_byte_code() && call.operands[2].is_none();
    is_plain && call.operands[1..].iter().flatten().all(|view| view.shape.iter().all(|&size| size == 1))
}

/// Quantizes tokens that are whole images, each with all threads.
fn long_tokens(call: &Call, values: Matrix<f32>, mut rotated: Option<&mut [f32]>, results: &mut [Output]) {
    let grid = || (Cuts::whole(1), Cuts::new(values.columns, call.team.threads(), ROTATION_BLOCK));
    for index in 0..values.rows {
        let (row, extent) = (values.row(index), Mutex::default());
        let mut room = rotated.as_deref_mut().map(|room| MatrixMut::new(room, 1, row.len()));
        call.team.blocks(&mut room, grid(), |_, part, room, _| match room {
            Some(mut room) => widen(&extent, Extent::of_rotated(call.isa, &row[part], room.row(0))),
            None => widen(&extent, Extent::of(call.isa, &row[part])),
        });
        let extent = extent.into_inner().unwrap_or_else(PoisonError::into_inner);
        let (scale, zero) = extent.token_coding(call.isa);
        let (row, gain) = rotated.as_deref().map_or((row, 1.0), |rotated| (rotated, ROTATION_GAIN));
        (cast_slice_mut(results[1].data())[index], results[2].data()[index]) = (scale / gain, zero as i32 as u8);
        let mut codes = MatrixMut::new(&mut results[0].data()[index * row.len()..], 1, row.len());
        call.team.blocks(&mut codes, grid(), |_, part, mut codes, _| {
            quantize::part_of_token(call.isa, &row[part], (scale, zero), codes.row(0));
        });
    }
}

/// An ending as an operator of its own.
pub(super) fn alone(call: &Call, ending: Ending, results: &mut [Output], staging: &mut Buffer) {
    let (values, extent) = (matrix::<f32>(call.operand(0)), Mutex::default());
    let is_long = values.rows < call.team.threads() && call.team.tasks_for(values.columns / 4) > 1;
    if matches!(ending, Ending::PerToken | Ending::Rotated) && call.operands[1].is_none() && is_long {
        return long_tokens(call, values, (ending == Ending::Rotated).then(|| staging.take(values.columns)), results);
    }
    if ending == Ending::Dynamic {
        call.team.blocks(&mut None::<MatrixMut<u8>>, row_grid(call, values), |rows, _, _, _| {
            widen(
                &extent,
                rows.map(|row| Extent::of(call.isa, values.row(row))).fold(Extent::default(), Extent::union),
            );
        });
    }
    second_pass(call, values, Quantizer::new(ending, &call.operands[1..]), extent, results);
}
