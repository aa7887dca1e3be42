//! Operators that work row by row: table lookups, norms of sums, and softmax.

use super::cuts::Cuts;
use super::ending::{Producer, produce};
use super::movement::Indices;
use super::strided::Strided;
use super::{Call, Output, Scratch, integer_at, rows_of};
use anyhow::Result;
use bytemuck::{cast_slice, cast_slice_mut};
use qfuse_ir::{Affine, DType, Op, TensorView};
use qfuse_kernels::{Buffer, Isa, norm::Norm, quantize};
use smallvec::SmallVec;

/// A task's rows should fit in the second-level cache several times over.
const MOST_TASK_BYTES: usize = 128 << 10;

/// One of the rows that are summed: a row of a tensor, or of a table at an index.
struct Term<'a> {
    source: TensorView<'a>,
    /// From a row of the result to a row of the tensor, or to a position among the indices.
    rows: Strided,
    indices: Option<Indices<'a>>,
    scale: Option<&'a [f32]>,
    zero: Option<TensorView<'a>>,
}

impl<'a> Term<'a> {
    /// Takes the operands of a lookup, or just a tensor.
    fn new(operands: &[Option<TensorView<'a>>], leading: &[usize]) -> Result<Option<Self>> {
        let [Some(source), indices, scale, zero] = [0, 1, 2, 3].map(|index| operands.get(index).copied().flatten())
        else {
            return Ok(None);
        };
        let shape = indices.map_or(&source.shape[..source.shape.len() - 1], |indices| indices.shape);
        let indices = indices.map(|indices| Indices::checked(indices, source.shape[0])).transpose()?;
        let scale = scale.map(|scale| cast_slice(scale.bytes));
        Ok(Some(Self { source, rows: Strided::broadcast(shape, leading), indices, scale, zero }))
    }

    /// The row as floats: where it lies, or decoded into `room`.
    #[inline]
    fn row<'b>(&'b self, isa: Isa, row: usize, room: &'b mut [f32]) -> &'b [f32] {
        let (position, width) = (self.rows.at(row), room.len());
        let row = self.indices.map_or(position, |indices| indices.at(position));
        let Some(scales) = self.scale else { return &cast_slice(self.source.bytes)[row * width..][..width] };
        let zero = self.zero.map_or(0, |zero| integer_at(zero, row.min(zero.bytes.len() - 1)) as i32);
        let coding =
            Affine { scale: scales[row.min(scales.len() - 1)].into(), zero, signed: self.source.dtype == DType::I8 };
        quantize::decode(isa, &self.source.bytes[row * width..][..width], coding, room);
        room
    }
}

struct Rows<'a> {
    isa: Isa,
    terms: SmallVec<[Term<'a>; 3]>,
    /// Without one, there is a single term, which is copied.
    norm: Option<Norm<'a>>,
}

impl Producer for Rows<'_> {
    fn row(&self, row: usize, _: usize, out: &mut [f32], sum: Option<&mut [f32]>, scratch: &mut Scratch) {
        let rooms = scratch.floats.take(self.terms.len() * out.len()).chunks_exact_mut(out.len());
        let mut terms: [&[f32]; 3] = [&[]; 3];
        for ((term, room), values) in self.terms.iter().zip(rooms).zip(&mut terms) {
            *values = term.row(self.isa, row, room);
        }
        match &self.norm {
            Some(norm) => norm.apply(self.isa, &terms[..self.terms.len()], sum, out),
            None => out.copy_from_slice(terms[0]),
        }
    }
}

pub(super) fn rows(op: &Op, call: &Call, results: &mut [Output], staging: &mut Buffer) -> Result<()> {
    let (count, operands_each, how) = match op {
        Op::Normalize { kind, epsilon } => (1, 1, Some((*kind, *epsilon))),
        Op::Norm(how) => (3, 1, Some((how.kind, how.epsilon))),
        Op::Embed(how) => (3, 4, Some((how.kind, how.epsilon))),
        _ => (1, 4, None),
    };
    let (shape, after) = (results[0].shape, count * operands_each);
    let mut terms = SmallVec::new();
    for operands in call.operands[..after].chunks(operands_each) {
        terms.extend(Term::new(operands, &shape[..shape.len() - 1])?);
    }
    let norm = how.map(|(kind, epsilon)| Norm {
        kind,
        epsilon: epsilon.0,
        weight: call.floats(after),
        shift: call.floats(after + 1),
    });
    let (rows, width) = rows_of(shape);
    let tasks = call.team.tasks_for(rows * (width + 100)).max(4 * rows * width / MOST_TASK_BYTES);
    let grid = (Cuts::new(rows, tasks, 1), Cuts::whole(width));
    produce(call, &Rows { isa: call.isa, terms, norm }, grid, op.ending(), results, staging)
}

pub(super) fn softmax(call: &Call, out: &mut Output) {
    let (source, (rows, width)) = (call.operand(0).bytes, rows_of(out.shape));
    call.team.stretches(out.data(), 4 * width, rows * (width + 50), |rows, out, _| {
        for (row, out) in rows.zip(out.chunks_exact_mut(4 * width)) {
            out.copy_from_slice(&source[4 * width * row..][..4 * width]);
            qfuse_kernels::softmax::softmax(call.isa, cast_slice_mut(out));
        }
    });
}
