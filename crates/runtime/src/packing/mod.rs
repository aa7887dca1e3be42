//! Runs a call on the tokens that can reach its outputs, as [`qfuse_ir::padding`] allows.
//!
//! Each sequence keeps one span of tokens. A packed value has its whole shape and memory, and fills only the start,
//! so a new mask costs no sizing, and a call that needs every token runs as if there were no packing.

mod choose;

use crate::cpu::{BYTES_PER_CYCLE, Team};
use anyhow::{Result, ensure};
use qfuse_ir::TensorView;
use qfuse_ir::padding::{Need, Reading, Role};
use qfuse_kernels::Buffer;
use smallvec::SmallVec;
use std::{ops::Range, sync::Arc};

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

pub(crate) type Shape = SmallVec<[usize; 5]>;

/// The tokens of one call.
#[derive(Default)]
pub struct Packer {
    /// Whether every span begins with its sequence.
    from_start: bool,
    pub(crate) spans: Spans,
    tokens: usize,
    /// For each token, the keys that it sees as a query.
    sees: Vec<Range<usize>>,
    is_real: Vec<bool>,
    /// A row of a boolean mask, as floats.
    row: Vec<f32>,
}

impl Packer {
    /// One that leaves out only the tokens at the end of a sequence.
    pub fn of_ends() -> Self {
        Self { from_start: true, ..Self::default() }
    }

    /// The span that each sequence keeps.
    pub fn kept(&self) -> impl Iterator<Item = &Range<usize>> {
        self.spans.kept.iter()
    }

    /// For each token, whether some mask shows it. Empty unless padding is to be zeroed.
    pub fn real_tokens(&self) -> &[bool] {
        &self.is_real
    }

    fn batch(&self) -> usize {
        self.spans.kept.len()
    }

    /// Fills the rooms of the operands that must be packed or made whole, and gives the shapes of the packed ones.
    pub(crate) fn prepare<'a>(
        &self,
        team: &Team,
        role: &Role,
        operand: impl Fn(usize) -> TensorView<'a>,
        result: &[usize],
        rooms: &mut Vec<Buffer>,
    ) -> Result<SmallVec<[Option<Shape>; 16]>> {
        let fits = |axis: usize| result[0] == self.batch() && result[axis] == self.tokens;
        ensure!(role.packed.is_none_or(fits), "it has other tokens than the mask");
        rooms.resize_with(rooms.len().max(role.operands.len()), Buffer::default);
        let prepare = |(position, (reading, room)): (usize, (&Reading, &mut Buffer))| {
            let axis = match *reading {
                Reading::Whole => None,
                Reading::Packed(axis) => Some(axis),
                Reading::Picked(axis) => self.pick(operand(position), axis, room).and(Ok(Some(axis)))?,
                Reading::Spread(need) => {
                    self.spread(team, operand(position).bytes, need, &operand, room).and(Ok(None))?
                }
            };
            Ok(axis.map(|axis| self.shape(operand(position).shape, axis)))
        };
        role.operands.iter().zip(rooms).enumerate().map(prepare).collect()
    }

    /// The shape of a value when it is packed.
    pub(crate) fn shape(&self, whole: &[usize], axis: usize) -> Shape {
        let mut shape = Shape::from_slice(whole);
        shape[0] = 1;
        shape[axis] = self.spans.total();
        shape
    }

    /// Copies the kept tokens of a whole value, which may broadcast over the batch and the tokens.
    fn pick(&self, whole: TensorView, axis: usize, room: &mut Buffer) -> Result<()> {
        let (batch, tokens) = (whole.shape[..axis].iter().product(), whole.shape[axis]);
        ensure!(
            [1, self.batch()].contains(&batch) && [1, self.tokens].contains(&tokens),
            "an operand has other tokens"
        );
        let length = whole.shape[axis + 1..].iter().product::<usize>() * whole.dtype.size();
        room.reserve(self.spans.total() * length)?;
        let mut out = room.bytes_mut();
        for (sequence, kept) in self.spans.kept.iter().enumerate() {
            let source = &whole.bytes[sequence % batch * tokens * length..];
            let target = out.split_off_mut(..kept.len() * length).expect("the room holds all spans");
            if tokens == self.tokens {
                target.copy_from_slice(&source[kept.start * length..kept.end * length]);
            } else {
                target.chunks_exact_mut(length.max(1)).for_each(|row| row.copy_from_slice(&source[..length]));
            }
        }
        Ok(())
    }

    /// Puts the tokens that a reader needs back in their places. `packed` has the size of the whole value.
    fn spread<'a>(
        &self,
        team: &Team,
        packed: &[u8],
        need: Need,
        operand: impl Fn(usize) -> TensorView<'a>,
        room: &mut Buffer,
    ) -> Result<()> {
        room.reserve(packed.len())?;
        let length = packed.len() / (self.batch() * self.tokens);
        let chosen = if let Need::Weighted { .. } = need { None } else { self.chosen(need, operand) };
        let (out, each) = (&mut room.bytes_mut()[..packed.len()], (self.tokens * length).max(1));
        let cycles = if chosen.is_some() { 0 } else { packed.len() / BYTES_PER_CYCLE };
        team.stretches(out, each, cycles, |sequences, out, _| {
            for (sequence, out) in sequences.zip(out.chunks_exact_mut(each)) {
                let (kept, start) = (&self.spans.kept[sequence], self.spans.starts[sequence]);
                let tokens = chosen.as_ref().unwrap_or(kept);
                if !tokens.is_empty() {
                    let first = start + tokens.start - kept.start;
                    out[tokens.start * length..tokens.end * length]
                        .copy_from_slice(&packed[first * length..][..tokens.len() * length]);
                }
                if chosen.is_none() {
                    out[..kept.start * length].fill(0);
                    out[kept.end * length..].fill(0);
                }
            }
        });
        Ok(())
    }

    /// Makes a packed output whole where it lies, with zeros for its padding.
    pub(crate) fn zero_padding(&self, output: &mut [u8]) {
        let Some(length) = output.len().checked_div(self.is_real.len()) else { return };
        for (sequence, kept) in self.spans.kept.iter().enumerate().rev() {
            let rows = self.spans.rows(sequence);
            output.copy_within(rows.start * length..rows.end * length, (sequence * self.tokens + kept.start) * length);
        }
        let rows = output.chunks_exact_mut(length.max(1)).zip(&self.is_real);
        rows.filter(|(_, is_real)| !**is_real).for_each(|(row, _)| row.fill(0));
    }
}
