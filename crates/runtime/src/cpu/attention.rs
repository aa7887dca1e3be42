//! Finds each head's queries, keys, values and mask by stride, with no transposes, and shares the heads out.

use super::cuts::Cuts;
use super::ending::{Producer, produce};
use super::strided::{Strided, strides_of};
use super::{Call, Output};
use anyhow::{Result, ensure};
use bytemuck::cast_slice;
use qfuse_ir::fused::{Attention, View};
use qfuse_ir::{DType, Products};
use qfuse_kernels::attention::{Head, Keys, Plane, QUERY_GRAIN};
use qfuse_kernels::{Buffer, Isa, Matrix, MatrixMut};
use qfuse_simd::dispatch;
use smallvec::SmallVec;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::{ops::Range, sync::Arc};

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

/// The tokens of a packed batch.
#[derive(Default)]
pub(crate) struct Spans {
    /// Those that each sequence keeps.
    pub kept: Vec<Range<usize>>,
    /// Where each sequence starts among the packed ones, and then their number.
    pub starts: Arc<Vec<usize>>,
}

impl Spans {
    pub fn total(&self) -> usize {
        self.starts[self.kept.len()]
    }

    pub fn rows(&self, sequence: usize) -> Range<usize> {
        self.starts[sequence]..self.starts[sequence + 1]
    }
}

/// The matrices in the last two axes of an operand.
pub(super) struct Operand<'a> {
    bytes: &'a [u8],
    /// From a head, counted over the whole batch, to its first element.
    heads: Strided,
    sizes: [usize; 2],
    strides: [usize; 2],
}

impl<'a> Operand<'a> {
    pub fn new(call: &Call<'a>, operand: usize, view: Option<&View>, batch: &[usize]) -> Self {
        let source = call.operand(operand);
        let (mut shape, mut stored): (SmallVec<[usize; 5]>, SmallVec<[usize; 5]>) =
            (source.shape.into(), source.shape.into());
        if let Some(capacity) = (call.capacity)(operand) {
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
    fn additive<'b>(&self, isa: Isa, head: usize, is_held: bool, room: &'b mut Buffer) -> &'b [f32] {
        let (start, values) = (self.heads.at(head), room.take(self.sizes[0] * self.sizes[1]));
        if !is_held {
            dispatch!(isa, |_simd| for (value, &shown) in values.iter_mut().zip(&self.bytes[start..]) {
                *value = if shown != 0 { 0.0 } else { f32::NEG_INFINITY };
            });
        }
        values
    }

    /// The `values` of one head of a mask or a scale, with the rows along `axis`.
    fn plane<'b>(&self, values: &'b [f32], axis: usize) -> Plane<'b> {
        let stride = |axis: usize| if self.sizes[axis] == 1 { 0 } else { self.strides[axis] };
        Plane { values, row_stride: stride(axis), column_stride: stride(1 - axis) }
    }

    /// One head, with the rows along `axis`.
    pub fn matrix(&self, head: usize, axis: usize) -> Matrix<'a, f32> {
        Matrix::strided(self.start(head), self.sizes[axis], self.sizes[1 - axis], self.strides[axis])
    }
}

struct Heads<'a> {
    call: &'a Call<'a>,
    how: &'a Attention,
    /// Queries, transposed keys and values.
    operands: [Operand<'a>; 3],
    mask: Option<Operand<'a>>,
    scales: [Option<Operand<'a>>; 4],
    /// The heads side by side in a row of the result.
    merged: usize,
    number: u64,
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
        for column in columns.clone().step_by(width) {
            let index = sequence * self.merged + column / width;
            let scale = |part: usize| {
                self.scales[part]
                    .as_ref()
                    .map_or(Plane::ONE, |scale| scale.plane(scale.start(index), usize::from(part == 1)))
            };
            let mask_start = self.mask.as_ref().map(|mask| mask.heads.at(index));
            let identity = (self.number, sequence, mask_start);
            let repeats_mask =
                scratch.last_mask.replace(identity) == Some(identity) && self.scales.iter().all(Option::is_none);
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
                queries: own(queries.matrix(index, 0), query_spans),
                keys: if keys.strides[0] == 1 {
                    Keys::Rows(own(keys.matrix(index, 1), spans))
                } else {
                    Keys::Columns(keys.matrix(index, 0))
                },
                values: own(values.matrix(index, 0), spans),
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
            let out = out.block(0..rows.len(), column - columns.start..column - columns.start + width);
            head.attend(self.call.isa, first..first + rows.len(), out, &mut scratch.kernel);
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
    let number = RUNS.fetch_add(1, Relaxed);
    produce(call, &Heads { call, how, operands, mask, scales, merged, number }, grid, how.ending, results, staging)
}
