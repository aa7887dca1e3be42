//! Runs an operator that produces rows of floats, together with the quantizer that may end it.
//!
//! A task that has whole rows quantizes them while they are in its cache, and floats that nothing else reads never
//! leave its thread. Otherwise, and for the one scale of a dynamic ending, a second pass follows.

use super::cuts::Cuts;
use super::{Call, Output, Scratch, integer_at, matrix, rows_of};
use anyhow::{Context, Result};
use bytemuck::{cast_slice, cast_slice_mut};
use qfuse_ir::fused::Ending;
use qfuse_ir::{Affine, Code, DType, TensorView};
use qfuse_kernels::quantize::{self, Extent};
use qfuse_kernels::{Ahead, Buffer, Isa, Matrix, MatrixMut, codes};
use std::ops::Range;
use std::sync::{Mutex, PoisonError};

pub(super) type Sides<'a> = [Option<&'a mut [u8]>; 2];

/// Fills a block of the result in two stages, either of which may be all there is.
pub(super) trait Producer: Sync {
    const FILLS_BLOCKS: bool = true;

    fn block(&self, _rows: Range<usize>, _columns: Range<usize>, _out: MatrixMut<f32>, _scratch: &mut Scratch) {}

    /// `sides` are this row of the operator's second and third results, if it has them and they are wanted.
    fn row(&self, _row: usize, _first_column: usize, _out: &mut [f32], _sides: Sides, _scratch: &mut Scratch) {}

    /// Memory to ask for while a row is being quantized.
    fn ahead(&self, _row: usize) -> Ahead<'_> {
        Ahead::default()
    }
}

#[derive(Clone, Copy)]
pub(super) enum Quantizer<'a> {
    PerToken { smoothing: Option<&'a [f32]> },
    Rotated { smoothing: Option<&'a [f32]> },
    Symmetric { smoothing: Option<&'a [f32]> },
    Coded(Affine),
}

/// Codes, and each row's scale and zero point where rows have their own.
pub(super) type Codes<'a> = (MatrixMut<'a, u8>, (Option<MatrixMut<'a, f32>>, Option<MatrixMut<'a, u8>>));

impl<'a> Quantizer<'a> {
    /// `None` for a dynamic ending, whose coding is known only when all rows are.
    fn new(ending: Ending, operands: &[Option<TensorView<'a>>]) -> Option<Self> {
        let floats = || operands[0].map(|view| cast_slice::<u8, f32>(view.bytes));
        match ending {
            Ending::PerToken => Some(Self::PerToken { smoothing: floats() }),
            Ending::Rotated => Some(Self::Rotated { smoothing: floats() }),
            Ending::Symmetric => Some(Self::Symmetric { smoothing: floats() }),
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

    #[inline]
    pub fn row(
        self,
        isa: Isa,
        values: &[f32],
        (codes, coding): &mut Codes,
        row: usize,
        ahead: Ahead,
        scratch: &mut Scratch,
    ) {
        match (self, coding) {
            (Self::PerToken { smoothing }, (Some(scales), Some(zeros))) => {
                (scales.row(row)[0], zeros.row(row)[0]) = quantize::per_token(isa, values, smoothing, codes.row(row));
            }
            (Self::Rotated { smoothing }, (Some(scales), Some(zeros))) => {
                let room = scratch.terms.take(values.len());
                (scales.row(row)[0], zeros.row(row)[0]) =
                    quantize::rotated(isa, values, smoothing, codes.row(row), room);
            }
            (Self::Symmetric { smoothing }, (Some(scales), _)) => {
                scales.row(row)[0] = quantize::symmetric(isa, values, smoothing, codes.row(row), ahead);
            }
            (Self::Coded(coding), _) => codes::encode(isa, values, coding, codes.row(row)),
            _ => unreachable!("the plan places scales and zero points"),
        }
    }
}

fn row_grid(call: &Call, values: Matrix<f32>) -> (Cuts, Cuts) {
    let tasks = call.team.tasks_for(values.rows * (values.columns / 4 + 50));
    (Cuts::new(values.rows, tasks, 1), Cuts::whole_rows())
}

fn widen(extent: &Mutex<Extent>, by: Extent) {
    let mut extent = extent.lock().unwrap_or_else(PoisonError::into_inner);
    *extent = extent.union(by);
}

/// Quantizes floats that are all there. `extent` is theirs, where the ending is dynamic.
fn second_pass(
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
    let mut codes = quantizer.outputs(results).expect("the plan places codes");
    call.team.blocks(&mut codes, row_grid(call, values), |rows, _, mut codes, local| {
        for row in rows.clone() {
            let ahead = Ahead::new(cast_slice(values.row((row + 1).min(values.rows - 1))), values.columns);
            quantizer.row(call.isa, values.row(row), &mut codes, row - rows.start, ahead, &mut local.scratch);
        }
    });
}

/// Whether a `Quantize` is one that an ending can do.
pub(super) fn has_one_coding(call: &Call, dtype: DType) -> bool {
    let is_plain = dtype.is_byte_integer() || dtype.is_byte_code() && call.operands[2].is_none();
    is_plain && call.operands[1..].iter().flatten().all(|view| view.shape.iter().all(|&size| size == 1))
}

/// An ending as an operator of its own.
pub(super) fn alone(call: &Call, ending: Ending, results: &mut [Output]) {
    let (values, extent) = (matrix::<f32>(call.operand(0)), Mutex::default());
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

pub(super) fn produce<P: Producer>(
    call: &Call,
    producer: &P,
    grid: (Cuts, Cuts),
    ending: Option<Ending>,
    results: &mut [Output],
    staging: &mut Buffer,
) -> Result<()> {
    let (operands, outputs) = match ending {
        None => (0, 0),
        Some(Ending::PerToken | Ending::Rotated) => (1, 3),
        Some(Ending::Symmetric) => (1, 2),
        Some(Ending::Static(_)) => (2, 1),
        Some(Ending::Dynamic) => (0, 3),
    };
    let (own, coded) = results.split_at_mut(results.len() - outputs);
    let (value, sides) = own.split_first_mut().context("it has no result")?;
    let (rows, width) = rows_of(value.shape);
    let quantizer = ending.and_then(|ending| Quantizer::new(ending, &call.operands[call.operands.len() - operands..]));
    let at_once = quantizer.filter(|_| grid.1.count() == 1 && width > 0);

    let mut floats: Option<&mut [f32]> = value.bytes.as_deref_mut().map(cast_slice_mut);
    if floats.is_none() && at_once.is_none() {
        staging.reserve(4 * rows * width).context("no memory for its rows")?;
        floats = Some(staging.take(rows * width));
    }
    let extent = Mutex::default();
    let mut sides = sides.iter_mut().map(Output::byte_rows);
    let mut outputs = (
        (
            floats.as_deref_mut().map(|floats| MatrixMut::new(floats, rows, width)),
            (sides.next().flatten(), sides.next().flatten()),
        ),
        at_once.and_then(|quantizer| quantizer.outputs(coded)),
    );
    let grid = (
        if rows * width == 0 { grid.0.repeated(0) } else { grid.0 },
        if grid.1.count() == 1 { Cuts::whole_rows() } else { grid.1 },
    );
    call.team.blocks(&mut outputs, grid, |rows, columns, ((floats, mut sides), mut codes), local| {
        let columns = columns.start..columns.end.min(width);
        let (height, width) = (rows.len(), columns.len());
        // A producer that works row by row can do with one row, which then stays in the first-level cache.
        let held = if P::FILLS_BLOCKS || floats.is_some() { height } else { 1 };
        let mut out = floats.unwrap_or_else(|| MatrixMut::new(local.block.take(held * width), held, width));
        producer.block(rows.clone(), columns.clone(), out.block(0..held, 0..width), &mut local.scratch);
        let mut seen = Extent::default();
        for row in 0..height {
            let (values, sides) =
                (out.row(row.min(held - 1)), [&mut sides.0, &mut sides.1].map(|side| Some(side.as_mut()?.row(row))));
            producer.row(rows.start + row, columns.start, values, sides, &mut local.scratch);
            if let Some((quantizer, codes)) = at_once.zip(codes.as_mut()) {
                quantizer.row(call.isa, values, codes, row, producer.ahead(rows.start + row), &mut local.scratch);
            } else if ending == Some(Ending::Dynamic) {
                seen = seen.union(Extent::of(call.isa, values));
            }
        }
        if ending == Some(Ending::Dynamic) {
            widen(&extent, seen);
        }
    });
    if let Some(floats) = floats.filter(|_| ending.is_some() && at_once.is_none()) {
        second_pass(call, Matrix::new(floats, rows, width), quantizer, extent, coded);
    }
    Ok(())
}
