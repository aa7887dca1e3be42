//! Shares the heads of an attention out between threads.

use super::cuts::Cuts;
use super::ending::{Producer, produce};
use super::operand::Operand;
use super::{Call, Output};
use crate::packing::Spans;
use anyhow::{Result, ensure};
use qfuse_ir::fused::Attention;
use qfuse_ir::{DType, Products};
use qfuse_kernels::attention::{Head, Keys, Plane, QUERY_GRAIN};
use qfuse_kernels::{Buffer, Matrix, MatrixMut};
use smallvec::SmallVec;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// With this many sequences for each thread, a task takes whole sequences.
const SEQUENCES_TO_OWN: usize = 4;
/// A task packs its own keys and values, which fewer queries than this would not repay.
const FEWEST_QUERIES: usize = 64;

/// More could overflow the 32-bit sums of weights and values.
const MOST_INT8_KEYS: usize = 1 << 16;

/// Numbers each attention that runs, so that a thread knows whether it has read its mask in an earlier task.
static RUNS: AtomicU64 = AtomicU64::new(0);

#[derive(Default)]
pub(super) struct Scratch {
    kernel: qfuse_kernels::attention::Scratch,
    /// A boolean mask as floats.
    mask: Buffer,
    /// The run, the sequence and the place in the mask of the last head.
    last_mask: Option<(u64, usize, Option<usize>)>,
}

struct Heads<'a> {
    call: &'a Call<'a>,
    how: &'a Attention,
    /// Queries, transposed keys and values.
    operands: [Operand<'a>; 3],
    pasts: [Option<Operand<'a>>; 2],
    mask: Option<Operand<'a>>,
    scales: [Option<Operand<'a>>; 4],
    /// The heads side by side in a row of the result.
    merged: usize,
    number: u64,
}

/// Whether the heads of a group are computed together.
fn takes_groups(how: &Attention, call: &Call, queries: &Operand) -> bool {
    let is_plain = matches!(how.products, Products::Float | Products::Int8) && call.spans.is_none();
    is_plain && queries.tokens() == 1 && how.merge_heads && how.views[1].group > 1
}

impl Heads<'_> {
    /// How many of `most` heads from `first` on differ only in their queries, and how far apart those are.
    fn sharers(&self, first: usize, most: usize) -> (usize, usize) {
        let [queries, keys, values] = &self.operands;
        if most < 2 || !takes_groups(self.how, self.call, queries) {
            return (1, 0);
        }
        let query = |offset: usize| queries.heads.at(first + offset) - queries.heads.at(first);
        let shared = |offset: usize| {
            [Some(keys), Some(values), self.mask.as_ref()].map(|part| Some(part?.heads.at(first + offset)))
        };
        let shares = |&offset: &usize| shared(offset) == shared(0) && query(offset) == offset * query(1);
        (1 + (1..most).take_while(shares).count(), query(1))
    }
}

impl<'a> Producer for Heads<'a> {
    fn block(&self, rows: Range<usize>, columns: Range<usize>, mut out: MatrixMut<f32>, scratch: &mut super::Scratch) {
        let ([queries, keys, values], scratch) = (&self.operands, &mut scratch.attention);
        let (length, width) = (queries.sizes[0], values.sizes[1]);
        let spans = self.call.spans.map(|(spans, _)| spans);
        let query_spans = self.call.spans.and_then(|(spans, packs_queries)| packs_queries.then_some(spans));
        let (sequence, first) = match query_spans {
            Some(spans) => {
                let sequence = spans.starts.partition_point(|&start| start <= rows.start) - 1;
                (sequence, rows.start - spans.starts[sequence])
            }
            None => (rows.start / length, rows.start % length),
        };
        let own = |matrix: Matrix<'a, f32>, spans: Option<&Spans>| {
            spans.map_or(matrix, |spans| matrix.rows(spans.rows(sequence)))
        };
        // The mask is whole.
        let [skipped_queries, skipped_keys] =
            [query_spans, spans].map(|spans| spans.map_or(0, |spans| spans.kept[sequence].start));
        let mut column = columns.start;
        while column < columns.end {
            let index = sequence * self.merged + column / width;
            let (count, stride) = self.sharers(index, (columns.end - column) / width);
            let scale = |part: usize| {
                self.scales[part]
                    .as_ref()
                    .map_or(Plane::ONE, |scale| scale.plane(scale.start(index), usize::from(part == 1)))
            };
            let mask_start = self.mask.as_ref().map(|mask| mask.heads.at(index));
            let identity = (self.number, sequence, mask_start);
            let repeats_mask = scratch.last_mask.replace(identity) == Some(identity);
            let is_boolean = self.call.operands[3].is_some_and(|mask| mask.dtype == DType::Bool);
            let mask = self.mask.as_ref().map(|mask| {
                let values = if is_boolean {
                    mask.additive(self.call.isa, index, repeats_mask, &mut scratch.mask)
                } else {
                    mask.start(index)
                };
                let plane = mask.plane(values, 0);
                Plane {
                    values: &values[skipped_queries * plane.row_stride + skipped_keys * plane.column_stride..],
                    ..plane
                }
            });
            let head = Head {
                queries: match count {
                    1 => own(queries.matrix(index, 0), query_spans),
                    _ => Matrix::strided(queries.start(index), count, queries.sizes[1], stride),
                },
                is_one_token: count > 1,
                keys: if keys.strides[0] == 1 {
                    Keys::Rows(own(keys.matrix(index, 1), spans))
                } else {
                    Keys::Columns(keys.matrix(index, 0))
                },
                values: own(values.matrix(index, 0), spans),
                pasts: [(0, 1), (1, 0)].map(|(past, axis)| Some(self.pasts[past].as_ref()?.matrix(index, axis))),
                mask,
                repeats_mask,
                scales: [0, 1, 2, 3].map(scale),
                scale: self.how.scale.0,
                bend: self.how.bend,
                products: self.how.products,
                zero_undefined_rows: self.how.zero_undefined_rows,
            };
            if column + width < self.merged * width && keys.strides[0] == 1 {
                let next = [(queries, 0, query_spans), (keys, 1, spans), (values, 0, spans)];
                scratch.kernel.foresee(next.map(|(operand, axis, spans)| own(operand.matrix(index + 1, axis), spans)));
            }
            let mut out = out.block(0..rows.len(), column - columns.start..column - columns.start + count * width);
            match count {
                1 => head.attend(self.call.isa, first..first + rows.len(), out, &mut scratch.kernel),
                _ => {
                    head.attend(self.call.isa, 0..count, MatrixMut::new(out.row(0), count, width), &mut scratch.kernel)
                }
            }
            column += count * width;
        }
    }
}

pub(super) fn attend(how: &Attention, call: &Call, results: &mut [Output], staging: &mut Buffer) -> Result<()> {
    let shape = results[0].shape;
    let mut batch: SmallVec<[usize; 5]> = shape[..shape.len() - 2].into();
    if let Some((spans, _)) = call.spans {
        batch[0] = spans.kept.len();
    }
    let sequences: usize = batch.iter().product();
    let width = how.views[2].arrange(call.operand(2).shape, |heads| [heads.count, heads.width]).pop().unwrap_or(0);
    let merged = if how.merge_heads { shape[shape.len() - 1] / width.max(1) } else { 1 };
    batch.extend(how.merge_heads.then_some(merged));
    let operands = [0, 1, 2].map(|index| Operand::new(call, index, Some(&how.views[index]), &batch));
    let (mut length, [depth, mut keys]) = (operands[0].sizes[0], operands[1].sizes);
    if let Some((spans, packs_queries)) = call.spans {
        keys = spans.kept.iter().map(Range::len).max().unwrap_or(0);
        length = if packs_queries { keys } else { length };
    }

    ensure!(
        how.products != Products::Int8 || keys <= MOST_INT8_KEYS,
        "int8 attention takes at most {MOST_INT8_KEYS} keys"
    );

    let per_head = (length + 32).saturating_mul((keys + 32) * (depth + width + 64)) / 128;
    let (tasks, threads) = (call.team.tasks_for(per_head.saturating_mul(sequences * merged)), call.team.threads());
    let (row_parts, column_parts) = if tasks == 1 || sequences >= SEQUENCES_TO_OWN * threads {
        (1, 1)
    } else if takes_groups(how, call, &operands[0]) {
        // Whole groups, unless they are too few to come out even.
        let groups = merged / how.views[1].group;
        let is_even = sequences * groups >= SEQUENCES_TO_OWN * threads || (sequences * groups).is_multiple_of(threads);
        (1, if is_even { groups } else { threads })
    } else {
        let per_sequence = tasks.div_ceil(sequences.max(1));
        let groups = (per_sequence..merged).find(|groups| merged.is_multiple_of(*groups)).unwrap_or(merged).max(1);
        ((2 * threads).div_ceil((sequences * groups).max(1)).min(length / FEWEST_QUERIES), groups)
    };
    let rows = Cuts::new(length, row_parts, QUERY_GRAIN);
    let grid = (
        if let Some((spans, true)) = call.spans { rows.at(&spans.starts) } else { rows.repeated(sequences) },
        Cuts::new(merged * width, column_parts, width.max(1)),
    );
    let [mask, scales @ ..] =
        [3, 4, 5, 6, 7].map(|index| call.operands[index].map(|_| Operand::new(call, index, None, &batch)));
    let pasts = [1, 2].map(|index| Some(Operand::of(call.pasts[index - 1]?, None, Some(&how.views[index]), &batch)));
    let number = RUNS.fetch_add(1, Relaxed);
    let heads = Heads { call, how, operands, pasts, mask, scales, merged, number };
    produce(call, &heads, grid, how.ending, results, staging)
}
