//! Operators that work row by row: table lookups, norms of sums, and softmax.

use super::cuts::Cuts;
use super::ending::{Producer, Quantizer, Sides, produce};
use super::movement::Indices;
use super::strided::Strided;
use super::{Call, Output, Scratch, integer_at, rows_of};
use anyhow::{Context, Result};
use bytemuck::{cast_slice, cast_slice_mut};
use qfuse_ir::{Affine, Code, DType, NormKind, Op, TensorView, fused};
use qfuse_kernels::elementwise::Domain;
use qfuse_kernels::norm::{Branch, Norm};
use qfuse_kernels::{Ahead, Buffer, Isa, codes};
use smallvec::SmallVec;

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

    /// The source's row for a row of the result, and its index there.
    #[inline]
    fn stored(&self, row: usize) -> (&'a [u8], usize) {
        let (position, length) =
            (self.rows.at(row), self.source.shape[self.source.shape.len() - 1] * self.source.dtype.size());
        let row = self.indices.map_or(position, |indices| indices.at(position));
        (&self.source.bytes[row * length..][..length], row)
    }

    /// The row as `dtype`: where it lies, or converted in `room`, which holds two rows of floats.
    #[inline]
    fn row<'b>(&'b self, isa: Isa, row: usize, dtype: DType, room: &'b mut [f32]) -> &'b [u8] {
        let ((bytes, row), (floats, narrow)) = (self.stored(row), room.split_at_mut(room.len() / 2));
        match self.scale {
            None if self.source.dtype == dtype => return bytes,
            None => f32::load(isa, self.source.dtype, bytes, 1, floats),
            Some(scales) => {
                let zero = self.zero.map_or(0, |zero| integer_at(zero, row.min(zero.bytes.len() - 1)) as i32);
                let code = Code { dtype: self.source.dtype, zero };
                codes::decode(isa, bytes, Affine { scale: scales[row.min(scales.len() - 1)], code }, floats);
            }
        }
        if dtype == DType::F32 {
            return cast_slice(floats);
        }
        let narrow = &mut cast_slice_mut(narrow)[..floats.len() * dtype.size()];
        f32::store(isa, floats, dtype, narrow);
        narrow
    }
}

struct Rows<'a> {
    call: &'a Call<'a>,
    how: fused::Norm,
    terms: SmallVec<[Term<'a>; 3]>,
    /// The position of the first weight among the operands.
    after_terms: usize,
    count: usize,
    width: usize,
}

impl<'a> Rows<'a> {
    fn new(call: &'a Call<'a>, how: fused::Norm, [terms, operands_each]: [usize; 2], shape: &[usize]) -> Result<Self> {
        let ((count, width), after_terms) = (rows_of(shape), terms * operands_each);
        let terms = call.operands[..after_terms]
            .chunks(operands_each)
            .map(|operands| Term::new(operands, &shape[..shape.len() - 1]));
        Ok(Self {
            call,
            how,
            terms: terms.filter_map(Result::transpose).collect::<Result<_>>()?,
            after_terms,
            count,
            width,
        })
    }

    fn grid(&self) -> (Cuts, Cuts) {
        (Cuts::new(self.count, self.call.team.tasks_for(self.count * (self.width + 100)), 1), Cuts::whole_rows())
    }

    fn branch<'b>(&'b self, index: usize, out: &'b mut [f32]) -> Branch<'b> {
        let [weight, shift] =
            [0, 1].map(|offset| self.call.operands.get(self.after_terms + 3 * index + offset).copied().flatten());
        Branch {
            weight: weight.map(|view| cast_slice(view.bytes)),
            shift: shift.map(|view| cast_slice(view.bytes)),
            out,
        }
    }

    /// The next row of a term.
    fn next(&self, term: Option<&Term<'a>>, row: usize) -> Ahead<'a> {
        term.filter(|_| row + 1 < self.count)
            .map_or_else(Ahead::default, |term| Ahead::new(term.stored(row + 1).0, self.width))
    }

    #[inline]
    fn normalise(
        &self,
        row: usize,
        sum: Option<&mut [u8]>,
        first: &mut [f32],
        second: Option<&mut [f32]>,
        scratch: &mut Scratch,
    ) {
        let (isa, fused::Norm { kind, epsilon, sum: dtype, rounding, .. }) = (self.call.isa, &self.how);
        let length = 2 * self.width * if *kind == NormKind::SiluMul { 2 } else { 1 };
        let rooms = scratch.terms.take(self.terms.len() * length).chunks_exact_mut(length);
        let mut terms: [&[u8]; 3] = [&[]; 3];
        for ((term, room), values) in self.terms.iter().zip(rooms).zip(&mut terms) {
            *values = term.row(isa, row, *dtype, room);
        }
        let norm =
            Norm { kind: *kind, epsilon: epsilon.0, rounding: *rounding, ahead: self.next(self.terms.first(), row) };
        let (first, second) = (self.branch(0, first), second.map(|second| self.branch(1, second)));
        norm.apply_to_bytes(isa, *dtype, &terms[..self.terms.len()], sum, first, second);
    }
}

impl Producer for Rows<'_> {
    const FILLS_BLOCKS: bool = false;

    fn row(&self, row: usize, _: usize, out: &mut [f32], [mut sum, rounded]: Sides, scratch: &mut Scratch) {
        self.normalise(row, sum.take_if(|_| self.how.kind != NormKind::SiluMul), out, None, scratch);
        [sum, rounded].into_iter().flatten().for_each(|copy| f32::store(self.call.isa, out, self.how.rounding, copy));
    }

    fn ahead(&self, row: usize) -> Ahead<'_> {
        self.next(self.terms.last(), row)
    }
}

pub(super) fn rows(op: &Op, call: &Call, results: &mut [Output], staging: &mut Buffer) -> Result<()> {
    let (how, terms) = match op {
        Op::Normalize { kind, epsilon } => (fused::Norm::in_f32(*kind, *epsilon), [1, 1]),
        Op::Norm(how) => (how.clone(), [3, 1]),
        Op::Embed(how) => (how.clone(), [3, 4]),
        _ => (fused::Norm::in_f32(NormKind::Identity, 0.0.into()), [1, 4]),
    };
    let rows = Rows::new(call, how, terms, results[0].shape)?;
    produce(call, &rows, rows.grid(), op.ending(), results, staging)
}

pub(super) fn twin(how: &fused::Norm, call: &Call, results: &mut [Output]) -> Result<()> {
    let rows = Rows::new(call, how.clone(), [3, 1], results[0].shape)?;
    let quantizers = [5, 8].map(|operand| Quantizer::Symmetric { smoothing: call.floats(operand) });
    let (sum, codes) = results.split_first_mut().context("it has no results")?;
    let (first, second) = codes.split_at_mut(2);
    let codes = quantizers[0].outputs(first).zip(quantizers[1].outputs(second)).context("the plan places codes")?;
    call.team.blocks(&mut (sum.byte_rows(), codes), rows.grid(), |range, _, (mut sum, mut codes), local| {
        let (first, second) = local.block.take::<f32>(2 * rows.width).split_at_mut(rows.width);
        for (index, row) in range.enumerate() {
            if rows.width > 0 {
                rows.normalise(row, sum.as_mut().map(|sum| sum.row(index)), first, Some(second), &mut local.scratch);
            }
            quantizers[0].row(call.isa, first, &mut codes.0, index, Ahead::default(), &mut local.scratch);
            quantizers[1].row(call.isa, second, &mut codes.1, index, rows.ahead(row), &mut local.scratch);
        }
    });
    Ok(())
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
