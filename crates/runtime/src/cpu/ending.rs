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
use qfuse_kernels::quantize::{self, Extent, Mixing, Peaks};
use qfuse_kernels::{Buffer, Isa, Matrix, MatrixMut, Traffic, codes, group};
use smallvec::SmallVec;
use std::ops::Range;
use std::sync::{Mutex, PoisonError};

/// A large last-level cache.
const CACHE_BYTES: usize = 40 << 20;

pub(super) type RowBytes<'a> = SmallVec<[&'a [u8]; 3 * group::MOST_ROWS]>;
pub(super) type Sides<'a> = [Option<MatrixMut<'a, u8>>; 2];

/// Fills a block of the result in two stages, either of which may be all there is.
pub(super) trait Producer: Sync {
    const FILLS_BLOCKS: bool = true;

    fn block(&self, _rows: Range<usize>, _columns: Range<usize>, _out: MatrixMut<f32>, _scratch: &mut Scratch) {}

    fn row(&self, _row: usize, _first_column: usize, _out: &mut [f32], _scratch: &mut Scratch) {}

    /// The second stage for a [group] of rows. `sides` are these rows of the operator's second and third results, if
    /// it has them and they are wanted.
    fn rows(&self, first: usize, first_column: usize, mut out: MatrixMut<f32>, _sides: Sides, scratch: &mut Scratch) {
        (0..out.rows()).for_each(|row| self.row(first + row, first_column, out.row(row), scratch));
    }
}

#[derive(Clone, Copy)]
enum Quantizer<'a> {
    PerToken(Mixing<'a>),
    Symmetric { smoothing: Option<&'a [f32]> },
    Fp8,
    Coded(Affine),
}

/// Codes, and each row's scale and zero point where rows have their own.
type Codes<'a> = (MatrixMut<'a, u8>, (Option<MatrixMut<'a, f32>>, Option<MatrixMut<'a, u8>>));

impl<'a> Quantizer<'a> {
    /// `None` for a dynamic ending, whose coding is known only when all rows are.
    fn new(ending: Ending, operands: &[Option<TensorView<'a>>]) -> Option<Self> {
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

    fn outputs<'b>(self, results: &'b mut [Output]) -> Option<Codes<'b>> {
        let count = if let Self::Coded(_) = self { 1 } else { results.len() };
        let mut results = results[..count].iter_mut();
        Some((
            results.next()?.matrix()?,
            (results.next().and_then(Output::matrix), results.next().and_then(Output::matrix)),
        ))
    }

    /// Quantizes a group of rows into those of `out` from `first` on.
    fn rows(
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

/// Cuts `0..rows` into groups.
pub(super) fn groups(rows: usize, size: usize) -> impl Iterator<Item = Range<usize>> {
    (0..rows).step_by(size).map(move |first| first..rows.min(first + size))
}

/// Whether a step moves more than any cache holds, so that its results would only push other things out.
pub(super) fn outgrows_caches(call: &Call, results: &[Output]) -> bool {
    let read = call.operands.iter().flatten().map(|view| view.bytes.len());
    read.chain(results.iter().flat_map(|result| &result.bytes).map(|bytes| bytes.len())).sum::<usize>() > CACHE_BYTES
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
fn long_tokens(call: &Call, values: Matrix<f32>, results: &mut [Output]) {
    let grid = || (Cuts::whole(1), Cuts::new(values.columns, call.team.threads(), 64));
    for index in 0..values.rows {
        let (row, extent) = (values.row(index), Mutex::default());
        call.team.blocks(&mut None::<MatrixMut<u8>>, grid(), |_, part, _, _| {
            widen(&extent, Extent::of(call.isa, &row[part]))
        });
        let extent = extent.into_inner().unwrap_or_else(PoisonError::into_inner);
        let (scale, zero) = extent.token_coding(call.isa);
        (cast_slice_mut(results[1].data())[index], results[2].data()[index]) = (scale, zero as i32 as u8);
        let mut codes = MatrixMut::new(&mut results[0].data()[index * row.len()..], 1, row.len());
        call.team.blocks(&mut codes, grid(), |_, part, mut codes, _| {
            quantize::part_of_token(call.isa, &row[part], (scale, zero), codes.row(0));
        });
    }
}

/// An ending as an operator of its own.
pub(super) fn alone(call: &Call, ending: Ending, results: &mut [Output]) {
    let (values, extent) = (matrix::<f32>(call.operand(0)), Mutex::default());
    let is_long = values.rows < call.team.threads() && call.team.tasks_for(values.columns / 4) > 1;
    if ending == Ending::PerToken && call.operands[1].is_none() && is_long {
        return long_tokens(call, values, results);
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
        Some(Ending::Fp8) => (0, 2),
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
        // A producer that works on groups of rows can do with room for one, which then stays in cache.
        let size = group::rows_for(width);
        let held = if P::FILLS_BLOCKS || floats.is_some() { height } else { height.min(size) };
        let mut out = floats.unwrap_or_else(|| MatrixMut::new(local.block.take(held * width), held, width));
        producer.block(rows.clone(), columns.clone(), out.block(0..held, 0..width), &mut local.scratch);
        let mut seen = Extent::default();
        for group in groups(height, size) {
            let (first, count) = (group.start, group.len());
            let mut values = out.rows_mut(if held == height { group.clone() } else { 0..count });
            let sides = [&mut sides.0, &mut sides.1].map(|side| Some(side.as_mut()?.rows_mut(group.clone())));
            producer.rows(rows.start + first, columns.start, values.rows_mut(0..count), sides, &mut local.scratch);
            if let Some((quantizer, codes)) = at_once.zip(codes.as_mut()) {
                quantizer.rows(call.isa, values.as_matrix(), codes, first, Traffic::default(), &mut local.scratch);
            } else if ending == Some(Ending::Dynamic) {
                seen = (0..count).fold(seen, |seen, row| seen.union(Extent::of(call.isa, values.row(row))));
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
