//! Operators that work row by row: table lookups, norms of sums, and softmax.

use super::cuts::Cuts;
use super::ending::{Producer, RowBytes, Sides, groups, outgrows_caches, produce};
use super::movement::Indices;
use super::strided::Strided;
use super::weights::layout_of;
use super::{Call, Output, Scratch, integer_at, rows_of};
use anyhow::{Context, Result};
use bytemuck::{cast_slice, cast_slice_mut};
use qfuse_ir::fused::{Ending, Form};
use qfuse_ir::{Affine, Code, DType, NormKind, Op, TensorView, fused};
use qfuse_kernels::elementwise::Domain;
use qfuse_kernels::gemm::Packed;
use qfuse_kernels::norm::{Branch, Norm};
use qfuse_kernels::quantize::{self, Peaks};
use qfuse_kernels::{Buffer, Isa, Matrix, MatrixMut, Traffic, codes, group};
use smallvec::SmallVec;
use std::ops::Range;

/// One of the rows that are summed: a row of a tensor, or of a table at an index.
struct Term<'a> {
    source: TensorView<'a>,
    /// From a row of the result to a row of the tensor, or to a position among the indices.
    rows: Strided,
    indices: Option<Indices<'a>>,
    scale: Option<&'a [f32]>,
    zero: Option<TensorView<'a>>,
    /// Stands in for a table, with a column for each of its rows.
    packed: Option<Packed<'a>>,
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
        Ok(Some(Self { source, rows: Strided::broadcast(shape, leading), indices, scale, zero, packed: None }))
    }

    /// The source's row for a row of the result.
    #[inline]
    fn index(&self, row: usize) -> usize {
        let position = self.rows.at(row);
        self.indices.map_or(position, |indices| indices.at(position))
    }

    fn row_bytes(&self) -> usize {
        self.source.shape[self.source.shape.len() - 1] * self.source.dtype.size()
    }

    #[inline]
    fn stored(&self, row: usize) -> &'a [u8] {
        &self.source.bytes[self.index(row) * self.row_bytes()..][..self.row_bytes()]
    }

    fn is_stored_as(&self, dtype: DType) -> bool {
        self.packed.is_none() && self.scale.is_none() && self.source.dtype == dtype
    }

    /// The row as `dtype`, in `room`, which holds two rows of floats.
    fn converted<'b>(&self, isa: Isa, row: usize, dtype: DType, room: &'b mut [f32]) -> &'b [u8] {
        let (index, (floats, narrow)) = (self.index(row), room.split_at_mut(room.len() / 2));
        let bytes = match self.packed {
            Some(packed) => {
                let bytes = &mut cast_slice_mut(narrow)[..self.row_bytes()];
                packed.column(index, bytes);
                bytes
            }
            None => self.stored(row),
        };
        match self.scale {
            None => f32::load(isa, self.source.dtype, bytes, 1, floats),
            Some(scales) => {
                let zero = self.zero.map_or(0, |zero| integer_at(zero, index.min(zero.bytes.len() - 1)) as i32);
                let code = Code { dtype: self.source.dtype, zero };
                codes::decode(isa, bytes, Affine { scale: scales[index.min(scales.len() - 1)], code }, floats);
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
    streams: bool,
}

impl<'a> Rows<'a> {
    fn new(
        call: &'a Call<'a>,
        how: fused::Norm,
        [terms, operands_each]: [usize; 2],
        results: &[Output],
    ) -> Result<Self> {
        let shape = results[0].shape;
        let ((count, width), after_terms) = (rows_of(shape), terms * operands_each);
        let terms = call.operands[..after_terms]
            .chunks(operands_each)
            .map(|operands| Term::new(operands, &shape[..shape.len() - 1]));
        let mut terms: SmallVec<[Term; 3]> = terms.filter_map(Result::transpose).collect::<Result<_>>()?;
        if let Some(cells) = call.weights {
            terms[0].packed = Some(Packed { layout: layout_of(call.isa, terms[0].source, Form::Transposed), cells });
        }
        Ok(Self {
            call,
            how,
            terms,
            after_terms,
            count,
            width,
            // A table is large, but few of its rows are read.
            streams: operands_each == 1 && outgrows_caches(call, results),
        })
    }

    fn grid(&self) -> (Cuts, Cuts) {
        (Cuts::new(self.count, self.call.team.tasks_for(self.count * (self.width + 100)), 1), Cuts::whole_rows())
    }

    /// A branch's weight and shift.
    fn affine(&self, branch: usize) -> [Option<&'a [f32]>; 2] {
        let operands = [0, 1].map(|offset| self.call.operands.get(self.after_terms + 3 * branch + offset));
        operands.map(|view| view.copied().flatten().map(|view| cast_slice(view.bytes)))
    }

    /// As many rows of each term as `rows` has, from its end on. A term of one row, such as a bias, is in cache.
    fn next(&self, rows: &Range<usize>) -> RowBytes<'a> {
        let terms =
            self.terms.iter().filter(|term| term.packed.is_none() && term.source.bytes.len() > term.row_bytes());
        terms.flat_map(|term| (rows.end..self.count).take(rows.len()).map(|row| term.stored(row))).collect()
    }

    fn normalise(
        &self,
        rows: Range<usize>,
        sum: Option<MatrixMut<u8>>,
        branches: &mut [Branch],
        traffic: Traffic,
        scratch: &mut Scratch,
    ) {
        let (isa, fused::Norm { kind, epsilon, sum: dtype, rounding, .. }) = (self.call.isa, &self.how);
        let length = 2 * self.width * if *kind == NormKind::SiluMul { 2 } else { 1 };
        let converted = self.terms.iter().filter(|term| !term.is_stored_as(*dtype)).count();
        let mut rooms = scratch.terms.take(converted * rows.len() * length).chunks_exact_mut(length);
        let mut terms: [[&[u8]; group::MOST_ROWS]; 3] = Default::default();
        for (term, bytes) in self.terms.iter().zip(&mut terms) {
            for (row, bytes) in rows.clone().zip(bytes) {
                *bytes = if term.is_stored_as(*dtype) {
                    term.stored(row)
                } else {
                    term.converted(isa, row, *dtype, rooms.next().expect("each converted row has room"))
                };
            }
        }
        let (norm, terms) = (
            Norm { kind: *kind, epsilon: epsilon.0, terms: *dtype, rounding: *rounding },
            terms.each_ref().map(|term| &term[..rows.len()]),
        );
        norm.apply(isa, &terms[..self.terms.len()], sum, branches, traffic);
    }

    /// Runs a norm or a gate whose branches each end in symmetric codes. `smoothing` has their operands' positions,
    /// and `sides` are the sum and the first branch's rounded result.
    fn symmetric(&self, smoothing: &[usize], [sum, rounded]: Sides, coded: &mut [Output]) -> Result<()> {
        // The cache must hold up to two branches, and up to two terms of this group and of the next.
        let (call, width, size) = (self.call, self.width, group::rows_for(4 * self.width));
        let mut coded = coded.as_chunks_mut().0.iter_mut().map(|[codes, scales]| codes.matrix().zip(scales.matrix()));
        let coded = (Some(coded.next().flatten().context("the plan places codes")?), coded.next().flatten());
        let vectors = |(index, &smoothing)| {
            let [weight, shift] = self.affine(index);
            [weight, shift, call.floats(smoothing)]
        };
        let vectors: SmallVec<[_; 2]> = smoothing.iter().enumerate().map(vectors).collect();
        let mut outputs = ((sum, rounded), coded);
        call.team.blocks(&mut outputs, self.grid(), |range, _, ((mut sum, mut rounded), mut coded), local| {
            let stride = width.next_multiple_of(16).max(16);
            let (copies, floats) =
                local.block.take(vectors.len() * (3 + size) * stride).split_at_mut(vectors.len() * 3 * stride);
            // A vector that straddles cache lines takes twice the loads, which many rows repay copying it for.
            let mut vectors: SmallVec<[_; 2]> = SmallVec::from_slice(&vectors[..]);
            for (vector, copy) in vectors.iter_mut().flatten().flatten().zip(copies.chunks_exact_mut(stride)) {
                if range.len() > size && !vector.as_ptr().addr().is_multiple_of(64) {
                    copy[..width].copy_from_slice(vector);
                    *vector = &copy[..width];
                }
            }
            for group in groups(range.len(), size) {
                let sides = [&mut sum, &mut rounded].map(|side| Some(side.as_mut()?.rows_mut(group.clone())));
                let coded = [&mut coded.0, &mut coded.1].into_iter().flatten();
                let coded =
                    coded.map(|(codes, scales)| (codes.rows_mut(group.clone()), scales.rows_mut(group.clone())));
                let rows = range.start + group.start..range.start + group.end;
                self.symmetric_group(rows, &vectors, sides, coded, floats, &mut local.scratch);
            }
        });
        Ok(())
    }

    /// The norm's last pass smooths the rows and finds their peaks, which spares the ending one of its own.
    fn symmetric_group<'b>(
        &self,
        rows: Range<usize>,
        vectors: &[[Option<&[f32]>; 3]],
        [sum, mut rounded]: Sides,
        coded: impl Iterator<Item = (MatrixMut<'b, u8>, MatrixMut<'b, f32>)>,
        floats: &mut [f32],
        scratch: &mut Scratch,
    ) {
        let (count, width, mut peaks) = (rows.len(), self.width, [[0.0; group::MOST_ROWS]; 2]);
        // The passes ask for the next rows in proportion to their time.
        let norm_time = match self.how.kind {
            NormKind::SiluMul => 8,
            NormKind::Identity if self.terms.len() == 1 => 3,
            _ => 3 * (1 + vectors.len()),
        };
        let ahead = self.next(&rows);
        let traffic = Traffic::new(&ahead, self.streams).split(norm_time, norm_time + 2 * vectors.len());
        if width > 0 {
            let parts = vectors.iter().zip(floats.chunks_exact_mut(count * width)).zip(&mut peaks);
            let mut branches: SmallVec<[_; 2]> = parts
                .map(|((&[weight, shift, smoothing], out), peaks)| {
                    let out = MatrixMut::new(out, count, width);
                    Branch { weight, shift, rounded: rounded.take(), smoothing, out, peaks: Some(peaks) }
                })
                .collect();
            self.normalise(rows, sum, &mut branches, traffic[0], scratch);
        }
        for (index, out) in coded.enumerate() {
            let (values, peaks) =
                (Matrix::new(&floats[index * count * width..], count, width), Peaks::Known(&peaks[index]));
            quantize::symmetric(self.call.isa, values, peaks, out, traffic[1].share(index, vectors.len()));
        }
    }
}

impl Producer for Rows<'_> {
    const FILLS_BLOCKS: bool = false;

    fn rows(&self, first: usize, _: usize, mut out: MatrixMut<f32>, [mut sum, rounded]: Sides, scratch: &mut Scratch) {
        let rows = first..first + out.rows();
        let (ahead, kept) = (self.next(&rows), sum.take_if(|_| self.how.kind != NormKind::SiluMul));
        let [weight, shift] = self.affine(0);
        let branch = Branch { weight, shift, ..Branch::new(out.rows_mut(0..rows.len())) };
        self.normalise(rows, kept, &mut [branch], Traffic::new(&ahead, self.streams), scratch);
        for mut copy in [sum, rounded].into_iter().flatten() {
            (0..out.rows()).for_each(|row| f32::store(self.call.isa, out.row(row), self.how.rounding, copy.row(row)));
        }
    }
}

pub(super) fn rows(op: &Op, call: &Call, results: &mut [Output], staging: &mut Buffer) -> Result<()> {
    let (how, terms) = match op {
        Op::Normalize { kind, epsilon } => (fused::Norm::in_f32(*kind, *epsilon), [1, 1]),
        Op::Norm(how) => (how.clone(), [3, 1]),
        Op::Embed(how) => (how.clone(), [3, 4]),
        _ => (fused::Norm::in_f32(NormKind::Identity, 0.0.into()), [1, 4]),
    };
    let rows = Rows::new(call, how, terms, results)?;
    if let (Some(Ending::Symmetric), [value, sum, rounded, coded @ ..]) = (op.ending(), &mut *results)
        && rows.how.kind != NormKind::Softmax
    {
        // The last pass can write one copy of the result. What stands for a gate's sum is such a copy too.
        let (mut sum, is_wide) = (sum.byte_rows(), value.bytes.is_some() && rows.how.rounding != DType::F32);
        let copies = [value.byte_rows(), sum.take_if(|_| rows.how.kind == NormKind::SiluMul), rounded.byte_rows()];
        let mut copies = copies.into_iter().flatten();
        if let (copy, None, false) = (copies.next(), copies.next(), is_wide) {
            return rows.symmetric(&[call.operands.len() - 1], [sum, copy], coded);
        }
    }
    produce(call, &rows, rows.grid(), op.ending(), results, staging)
}

pub(super) fn twin(how: &fused::Norm, call: &Call, results: &mut [Output]) -> Result<()> {
    let rows = Rows::new(call, how.clone(), [3, 1], results)?;
    let (sum, coded) = results.split_first_mut().context("it has no results")?;
    rows.symmetric(&[5, 8], [sum.byte_rows(), None], coded)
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
