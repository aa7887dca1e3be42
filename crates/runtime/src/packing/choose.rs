//! Finds the tokens to keep from the values of a call's masks, indices and weights.

use super::Packer;
use crate::cpu::{Indices, integer_at};

use bytemuck::cast_slice;
use qfuse_ir::infer::slice_bounds;
use qfuse_ir::padding::{Need, Role};
use qfuse_ir::{DType, Dim, Op, Padding, Products, TensorView};
use std::{ops::Range, sync::Arc};

/// The smallest range that covers both.
fn hull(a: &Range<usize>, b: &Range<usize>) -> Range<usize> {
    match (a.is_empty(), b.is_empty()) {
        (true, _) => b.clone(),
        (_, true) => a.clone(),
        _ => a.start.min(b.start)..a.end.max(b.end),
    }
}

/// From the first to the last element that `holds`.
fn extent<T>(row: &[T], holds: impl Fn(&T) -> bool) -> Range<usize> {
    row.iter().position(&holds).unwrap_or(0)..row.iter().rposition(&holds).map_or(0, |last| last + 1)
}

impl Packer {
    /// Finds the tokens that a call's outputs need, and gives whether that is not all of them.
    /// `steps` are the nodes with a role, with operands for `view`. `outputs` are the token axes of the packed outputs.
    pub fn choose<'a, 'b>(
        &mut self,
        steps: impl Iterator<Item = (&'b Op, &'b Role, &'b [Option<usize>])> + Clone,
        outputs: impl Iterator<Item = usize> + Clone,
        padding: Padding,
        view: impl Fn(usize) -> TensorView<'a>,
        [batch, tokens]: [usize; 2],
    ) -> bool {
        let zeroes_padding = padding == Padding::Skip
            && outputs.clone().any(|axis| axis == 1)
            && steps.clone().any(|(op, ..)| matches!(op, Op::Attention(_)));
        let mut needs_all = outputs.clone().any(|axis| axis != 1 || !zeroes_padding);
        if needs_all && !zeroes_padding {
            self.is_real.clear();
            return false;
        }
        self.begin(batch, tokens, zeroes_padding);
        let mut last_mask = None;
        for (op, role, operands) in steps {
            let operand = |position: usize| view(operands[position].expect("its role needs it"));
            needs_all |= role.needs().any(|need| self.need(need, operand).is_none());
            if let Op::Attention(how) = op {
                let mask = Some((operands[3], how.products, role.packed));
                if std::mem::replace(&mut last_mask, mask) != mask
                    && self.mask(operand(3), how.products, role.packed.is_some()).is_none()
                {
                    self.is_real.fill(true);
                    needs_all = true;
                }
            }
        }
        if needs_all {
            self.keep_all();
        }
        self.finish()
    }

    /// Starts choosing, with no token wanted yet.
    fn begin(&mut self, batch: usize, tokens: usize, zeroes_padding: bool) {
        self.tokens = tokens;
        for (ranges, count) in [(&mut self.spans.kept, batch), (&mut self.sees, batch * tokens)] {
            ranges.clear();
            ranges.resize(count, 0..0);
        }
        self.spans.kept.fill(0..usize::from(self.from_start));
        self.is_real.clear();
        self.is_real.resize(if zeroes_padding { batch * tokens } else { 0 }, false);
    }

    fn want(&mut self, sequence: usize, tokens: Range<usize>) {
        self.spans.kept[sequence] = hull(&self.spans.kept[sequence], &tokens);
    }

    /// The tokens that a gather or slice takes from each sequence, or more. `operand` gives the node's operands.
    pub(super) fn chosen<'a>(&self, need: Need, operand: impl Fn(usize) -> TensorView<'a>) -> Option<Range<usize>> {
        let Need::Sliced(step) = need else {
            let indices = Indices::checked(operand(1), self.tokens).ok()?;
            return Some((0..indices.count()).fold(0..0, |all, at| hull(&all, &(indices.at(at)..indices.at(at) + 1))));
        };
        let bound = |view: TensorView| (!view.bytes.is_empty()).then(|| Dim::Fixed(integer_at(view, 0)));
        let (first, count) = slice_bounds(&self.tokens.into(), &bound(operand(1))?, &bound(operand(2))?, step);
        let Some(steps) = count.size()?.checked_sub(1) else { return Some(0..0) };
        let (first, last) = (first.size()?, (first.fixed()? + steps as i64 * step) as usize);
        Some(first.min(last)..first.max(last) + 1)
    }

    /// Keeps the tokens that a reader needs. `None` where its operands do not fit, which it will then report itself.
    fn need<'a>(&mut self, need: Need, operand: impl Fn(usize) -> TensorView<'a>) -> Option<()> {
        let Need::Weighted { operand: position, axis, by_zeros } = need else {
            let chosen = self.chosen(need, operand)?;
            (0..self.batch()).for_each(|sequence| self.want(sequence, chosen.clone()));
            return Some(());
        };
        let TensorView { dtype, shape, bytes } = operand(position);
        (shape[0] == self.batch() && shape[axis] == self.tokens && !bytes.is_empty()).then_some(())?;
        // In every type that is multiplied, bytes of zero are a zero.
        let (length, lines) =
            (shape[axis + 1..].iter().product::<usize>() * dtype.size(), shape[1..axis].iter().product::<usize>());
        let counts = |weights: &[u8]| {
            if by_zeros { weights.contains(&0) } else { weights.iter().fold(0, |any, byte| any | byte) != 0 }
        };
        for (index, line) in bytes.chunks_exact(length * self.tokens).enumerate() {
            let mut tokens = line.chunks_exact(length);
            let end = tokens.clone().rposition(counts).map_or(0, |last| last + 1);
            self.want(index / lines, tokens.position(counts).unwrap_or(0)..end);
        }
        Some(())
    }

    /// Notes which keys a mask shows. Queries that are not packed all count as wanted.
    fn mask(&mut self, mask: TensorView, products: Products, packs_queries: bool) -> Option<()> {
        let size = |from_last: usize| mask.shape.iter().nth_back(from_last).copied().unwrap_or(1);
        let (batch, queries, tokens) = (size(3), size(1), self.tokens);
        let fits = [1, self.batch()].contains(&batch) && (!packs_queries || [1, tokens].contains(&queries));
        (fits && size(0) == tokens && !mask.bytes.is_empty()).then_some(())?;
        let (mut floats, rows) = (std::mem::take(&mut self.row), size(2) * queries);
        for sequence in 0..self.batch() {
            let first = if batch == 1 { 0 } else { sequence * rows };
            for (index, bytes) in mask.bytes.chunks_exact(tokens * mask.dtype.size()).skip(first).take(rows).enumerate()
            {
                if mask.dtype == DType::Bool {
                    floats.clear();
                    floats.extend(bytes.iter().map(|&shown| if shown != 0 { 0.0 } else { f32::NEG_INFINITY }));
                }
                let row: &[f32] = if mask.dtype == DType::Bool { &floats } else { cast_slice(bytes) };
                let highest = row.iter().copied().fold(f32::NEG_INFINITY, f32::max);
                let seen = extent(row, |value| !(value - highest).lt(&-products.hiding_gap()));
                let own = &mut self.sees[sequence * tokens..][..tokens];
                if !highest.is_finite() {
                    // Its softmax is NaN, which no weight of zero takes away again.
                    self.want(sequence, 0..tokens);
                } else if !packs_queries {
                    self.want(sequence, seen);
                } else {
                    let askers = if queries == 1 { 0..tokens } else { index % queries..index % queries + 1 };
                    own[askers].iter_mut().for_each(|keys| *keys = hull(keys, &seen));
                }
                let real = self.is_real.iter_mut().skip(sequence * tokens).take(tokens);
                real.zip(row).for_each(|(is_real, value)| *is_real |= !value.lt(&-Products::Int8.hiding_gap()));
            }
        }
        self.row = floats;
        Some(())
    }

    /// Adds all that the wanted tokens see, and gives whether any token is left out.
    fn finish(&mut self) -> bool {
        let (tokens, starts) = (self.tokens, Arc::make_mut(&mut self.spans.starts));
        starts.clear();
        starts.push(0);
        for (sequence, kept) in self.spans.kept.iter_mut().enumerate() {
            let real = self.is_real.get(sequence * tokens..(sequence + 1) * tokens).unwrap_or_default();
            let mut wider = hull(kept, &extent(real, |&is_real| is_real));
            loop {
                *kept = wider;
                wider = self.sees[sequence * tokens..][kept.clone()]
                    .iter()
                    .fold(kept.clone(), |all, keys| hull(&all, keys));
                if wider == *kept {
                    break;
                }
            }
            starts.push(starts[sequence] + kept.len());
        }
        self.spans.total() < self.batch() * tokens
    }

    /// Gives up on packing this call.
    pub fn keep_all(&mut self) {
        self.spans.kept.fill(0..self.tokens);
        self.finish();
    }
}
