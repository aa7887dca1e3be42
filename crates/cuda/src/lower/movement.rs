//! Operators that move elements, and the copies that give other kernels the layout they need.

use super::elementwise::domain;
use super::{Lowering, constant, fault};
use crate::array::Array;
use anyhow::{Context, Result, bail};
use qfuse_ir::fused::View;
use qfuse_ir::infer::slice_bounds;
use qfuse_ir::{DType, Dim, Op, Tensor};

/// A view of a source, before its heads are repeated.
pub(super) fn viewed(source: &Array, view: &View) -> Array {
    let last = source.rank() - 1;
    let cut = view
        .heads
        .map(|heads| source.sliced(last, heads.first_column, heads.count * heads.width, 1).split(last, heads.width));
    cut.as_ref().unwrap_or(source).permuted(&view.order)
}

impl Lowering<'_> {
    pub(super) fn copy(&mut self, from: &Array, to: &Array) {
        self.map(to, domain(from.dtype), &[Some(from)], "READ(in0)");
    }

    pub(super) fn copied(&mut self, array: &Array, dtype: DType) -> Result<Array> {
        let copy = self.scratch(dtype, &array.shape)?;
        self.copy(array, &copy);
        Ok(copy)
    }

    /// The array itself if it is dense and has this type, and otherwise such a copy.
    pub(super) fn dense(&mut self, array: &Array, dtype: DType) -> Result<Array> {
        if array.is_dense() && array.dtype == dtype {
            Ok(array.reshaped(&array.shape))
        } else {
            self.copied(array, dtype)
        }
    }

    pub(super) fn padded_copy(&mut self, array: &Array, dtype: DType) -> Result<Array> {
        let copy = self.padded(dtype, &array.shape)?;
        self.copy(array, &copy);
        Ok(copy)
    }

    pub(super) fn movement(&mut self, op: &Op) -> Result<()> {
        let (x, out) = (self.operand(0), self.result(0)?);
        match op {
            Op::Expand => self.copy(&x, &out),
            Op::Transpose(order) => self.copy(&x.permuted(order), &out),
            Op::Slice { axis, step } => {
                let bound = |index| self.operand(index).tensor().map(|bound| Dim::Fixed(bound.to_i64()[0]));
                let (start, end) = bound(1).zip(bound(2)).context("its bounds are not known before it runs")?;
                let first = slice_bounds(&x.shape[*axis].into(), &start, &end, *step).0.size().unwrap_or(0);
                self.copy(&x.sliced(*axis, first, out.shape[*axis], *step as isize), &out);
            }
            Op::Concat(axis) => {
                let mut start = 0;
                for part in
                    (0..self.graph.operands(self.node).len()).map(|index| self.operand(index)).collect::<Vec<_>>()
                {
                    self.copy(&part, &out.sliced(*axis, start, part.shape[*axis], 1));
                    start += part.shape[*axis];
                }
            }
            Op::Gather(axis) => self.gather(*axis, &x, &out)?,
            Op::Heads(view) => self.heads(view, &x, &out)?,
            _ => bail!("it is no movement"),
        }
        Ok(())
    }

    fn gather(&mut self, axis: usize, table: &Array, out: &Array) -> Result<()> {
        let (indices, size) = (self.operand(1), table.shape[axis]);
        let [outer, inner] = [&table.shape[..axis], &table.shape[axis + 1..]].map(|sizes| sizes.iter().product());
        let (check, out) = (self.check(Some(size))?, out.reshaped(&[outer, indices.count(), inner]));
        let first_entry = table.reshaped(&[outer, size, inner]).sliced(1, 0, 1, 1);
        let entry = "get<D>(p.in0, AT(in0) + p.inner * checked_index(p.in1[AT(in1)], p.size, p.fault, p.check))";
        let operands = [Some(&first_entry), Some(&indices.reshaped(&[indices.count(), 1]))];
        let launch = self.mapping(&out, domain(table.dtype), &operands, entry).pointer("fault", &fault());
        self.push(launch.int("inner", inner).int("size", size).int("check", check as usize));
        Ok(())
    }

    fn heads(&mut self, view: &View, source: &Array, out: &Array) -> Result<()> {
        let (mut x, tokens, last) = (viewed(source, view), out.rank() - 2, out.rank() - 1);
        let new = out.sliced(tokens, out.size(2) - x.size(2), x.size(2), 1);
        if view.group > 1 {
            x = self.dense(&x.repeated(tokens, view.group), x.dtype)?.reshaped(&new.shape);
        }
        if let Some(past) = self.optional(3) {
            self.copy(&past, &out.sliced(tokens, 0, past.size(2), 1));
        }
        let Some((cos, sin)) = self.optional(1).zip(self.optional(2)) else {
            self.copy(&x, &new);
            return Ok(());
        };
        let [x, cos, sin, new] =
            [&x, &cos, &sin, &new].map(|array| array.broadcast(&new.shape).split(last, out.size(1) / 2));
        let (turned, signs) = (x.sliced(last, 1, 2, -1), constant(Tensor::new(&[2, 1], vec![-1f32, 1.0])));
        let rotated = "READ(in0) * READ(in1) + READ(in2) * READ(in3) * READ(in4)";
        self.map(&new, DType::F32, &[&x, &cos, &signs, &turned, &sin].map(Some), rotated);
        Ok(())
    }
}
