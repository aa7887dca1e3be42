//! Shorthands for the few nodes that translations and expansions build again and again.

use crate::{Binary, Builder, DType, Dim, Op, Reduction, Shape, Unary, Value};
use anyhow::{Context, Result};
use itertools::Itertools;

impl Builder<'_> {
    pub fn shape(&self, x: Value) -> Result<Shape> {
        self[x].shape.clone().context("the rank of an operand is known only at run time, which is not supported here")
    }

    pub fn rank(&self, x: Value) -> Result<usize> {
        Ok(self.shape(x)?.len())
    }

    /// The product of some of `x`'s sizes, as a vector of one element.
    pub fn size_of(&mut self, x: Value, axes: std::ops::Range<usize>) -> Result<Value> {
        let product = Dim::product(self.shape(x)?.get(axes.clone()).context("an operand has too few axes")?);
        if product.is_known() {
            return self.sizes([product]);
        }
        let shape = self.apply(Op::Shape, &[x])?;
        let (start, end) = (self.sizes([axes.start])?, self.sizes([axes.start + 1])?);
        let first = self.apply(Op::Slice { axis: 0, step: 1 }, &[shape, start, end])?;
        let rest = self.size_of(x, axes.start + 1..axes.end)?;
        self.binary(Binary::Mul, first, rest)
    }

    /// Reshapes to the sizes in `parts`, joined.
    pub fn reshape(&mut self, x: Value, parts: &[Value]) -> Result<Value> {
        let target = if parts.is_empty() { self.sizes([0usize; 0])? } else { self.apply(Op::Concat(0), parts)? };
        self.apply(Op::Reshape, &[x, target])
    }

    /// Reshapes so that each new axis is a run of old ones. An empty run makes an axis of size 1.
    pub fn regroup(&mut self, x: Value, runs: impl IntoIterator<Item = std::ops::Range<usize>>) -> Result<Value> {
        let parts: Vec<Value> = runs.into_iter().map(|run| self.size_of(x, run)).try_collect()?;
        self.reshape(x, &parts)
    }

    /// Splits the last axis in two.
    pub fn split_last_axis(&mut self, x: Value, outer: usize, inner: usize) -> Result<Value> {
        let leading = 0..self.rank(x)?.saturating_sub(1);
        let mut parts: Vec<Value> = leading.map(|axis| self.size_of(x, axis..axis + 1)).try_collect()?;
        parts.push(self.sizes([outer, inner])?);
        self.reshape(x, &parts)
    }

    /// Swaps two axes, counted from the last, which is 1.
    pub fn swap_axes(&mut self, x: Value, a: usize, b: usize) -> Result<Value> {
        let rank = self.rank(x)?;
        anyhow::ensure!(a.max(b) <= rank, "an operand has too few axes");
        let mut order = (0..rank).collect_vec();
        order.swap(rank - a, rank - b);
        self.apply(Op::Transpose(order), &[x])
    }

    /// `[.., H, L, D]` to `[.., L, H·D]`.
    pub fn merge_heads(&mut self, x: Value) -> Result<Value> {
        let (swapped, rank) = (self.swap_axes(x, 3, 2)?, self.rank(x)?);
        self.regroup(swapped, (0..rank - 2).map(|axis| axis..axis + 1).chain(std::iter::once(rank - 2..rank)))
    }

    /// Reduces one axis, counted from the last, which is 1.
    pub fn reduce(&mut self, reduction: Reduction, x: Value, from_last: usize) -> Result<Value> {
        let axis = self.rank(x)?.checked_sub(from_last).context("an operand has too few axes")?;
        self.apply(Op::Reduce { reduction, axes: axis..axis + 1 }, &[x])
    }

    pub fn cast(&mut self, x: Value, to: DType) -> Result<Value> {
        self.apply(Op::Cast(to), &[x])
    }

    pub fn unary(&mut self, op: Unary, x: Value) -> Result<Value> {
        self.apply(Op::Unary(op), &[x])
    }

    pub fn binary(&mut self, op: Binary, a: Value, b: Value) -> Result<Value> {
        self.apply(Op::Binary(op), &[a, b])
    }

    /// `x ∘ operand`, or `x` where there is no operand.
    pub fn maybe(&mut self, op: Binary, x: Value, operand: Option<Value>) -> Result<Value> {
        operand.map_or(Ok(x), |operand| self.binary(op, x, operand))
    }

    pub fn with_number(&mut self, op: Binary, x: Value, number: f32) -> Result<Value> {
        let number = self.scalar(self[x].dtype, number.into())?;
        self.binary(op, x, number)
    }

    /// Zero wherever `x` is NaN.
    pub fn zero_nan(&mut self, x: Value) -> Result<Value> {
        let (undefined, zero) = (self.unary(Unary::IsNan, x)?, self.scalar(self[x].dtype, 0.0)?);
        self.apply(Op::Where, &[undefined, zero, x])
    }

    pub fn reversed(&mut self, x: Value, axis: usize) -> Result<Value> {
        let operands = [x, self.sizes([-1i64])?, self.sizes([i64::MIN])?];
        self.apply(Op::Slice { axis, step: -1 }, &operands)
    }
}
