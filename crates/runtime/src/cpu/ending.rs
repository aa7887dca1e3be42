//! Runs an operator that produces rows of floats, together with the quantizer that may end it.
//!
//! A task that has whole rows quantizes them while they are in its cache, and floats that nothing else reads never
//! leave its thread. Otherwise, and for the one scale of a dynamic ending, a second pass follows.

use super::cuts::Cuts;
use super::quantizer::{Quantizer, second_pass, widen};
use super::{Call, Output, Scratch, rows_of};
use anyhow::{Context, Result};
use bytemuck::cast_slice_mut;
use qfuse_ir::fused::Ending;
use qfuse_kernels::quantize::Extent;
use qfuse_kernels::{Buffer, Matrix, MatrixMut, Traffic, group};
use smallvec::SmallVec;
use std::ops::Range;
use std::sync::Mutex;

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

/// Cuts `0..rows` into groups.
pub(super) fn groups(rows: usize, size: usize) -> impl Iterator<Item = Range<usize>> {
    (0..rows).step_by(size).map(move |first| first..rows.min(first + size))
}

/// Whether a step moves more than any cache holds, so that its results would only push other things out.
pub(super) fn outgrows_caches(call: &Call, results: &[Output]) -> bool {
    let read = call.operands.iter().flatten().map(|view| view.bytes.len());
    read.chain(results.iter().flat_map(|result| &result.bytes).map(|bytes| bytes.len())).sum::<usize>() > CACHE_BYTES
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
