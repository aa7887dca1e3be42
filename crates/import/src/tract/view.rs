//! tract merges and moves axes around each product, which would hide tokens and heads from the rules.
//! So those changes are only noted, and carried out when an operator needs them.

use anyhow::{Context, Result};
use itertools::Itertools;
use qfuse_ir::{Builder, Dim, Op, Value};
use std::ops::Range;

/// A tensor of tract's, in terms of the value that holds its elements.
#[derive(Clone)]
pub(super) struct View {
    pub value: Value,
    /// For each of tract's axes, the axes of the value that are merged in it. Any that are not listed have size 1.
    pub axes: Vec<Vec<usize>>,
}

/// Numbers the axes of a value through, in runs of these lengths.
pub(super) fn runs(lengths: impl IntoIterator<Item = usize>) -> Vec<Vec<usize>> {
    let mut next = 0..;
    lengths.into_iter().map(|length| next.by_ref().take(length).collect()).collect()
}

pub(super) fn with_shape(builder: &mut Builder, x: Value, shape: Vec<Dim>) -> Result<Value> {
    let target = builder.sizes(shape)?;
    builder.apply(Op::Reshape, &[x, target])
}

impl View {
    pub fn whole(builder: &Builder, value: Value) -> Result<Self> {
        Ok(Self { value, axes: runs(vec![1; builder.rank(value)?]) })
    }

    /// Another value in the same layout.
    pub fn holding(&self, value: Value) -> Self {
        Self { value, axes: self.axes.clone() }
    }

    /// The sizes that are merged in each axis.
    pub fn factors(&self, builder: &Builder) -> Result<Vec<Vec<Dim>>> {
        let shape = builder.shape(self.value)?;
        Ok(self.axes.iter().map(|merged| merged.iter().map(|&axis| shape[axis].clone()).collect()).collect())
    }

    pub fn shape(&self, builder: &Builder) -> Result<Vec<Dim>> {
        Ok(self.factors(builder)?.iter().map(Dim::product).collect())
    }

    /// The elements with the axes in `order`, which may leave out those of size 1, and reshaped to `shape`.
    pub fn arranged(
        &self,
        builder: &mut Builder,
        order: impl IntoIterator<Item = usize>,
        shape: Vec<Dim>,
    ) -> Result<Value> {
        let own = builder.shape(self.value)?;
        let listed = order.into_iter().flat_map(|axis| self.axes[axis].iter().copied()).collect_vec();
        let mut x = self.value;
        if !listed.iter().filter(|&&axis| !own[axis].is(1)).is_sorted() {
            let order = (0..own.len()).filter(|axis| !listed.contains(axis)).chain(listed.iter().copied());
            x = builder.apply(Op::Transpose(order.collect()), &[x])?;
        }
        with_shape(builder, x, shape)
    }

    /// The value with just the axes that tract sees.
    pub fn plain(&self, builder: &mut Builder) -> Result<Value> {
        let shape = self.shape(builder)?;
        self.arranged(builder, 0..self.axes.len(), shape)
    }

    /// The same tensor, held so that `last` is the value's last axis.
    pub fn ending_in(&self, builder: &mut Builder, last: usize) -> Result<Self> {
        let mut factors = self.factors(builder)?;
        factors[last] = vec![Dim::product(factors.get(last).context("no such axis")?)];
        let order = (0..factors.len()).sorted_by_key(|&axis| (axis == last, self.axes[axis].first())).collect_vec();
        let shape = order.iter().flat_map(|&axis| factors[axis].clone()).collect();
        let placed = order.iter().zip(runs(order.iter().map(|&axis| factors[axis].len())));
        let axes = placed.sorted().map(|(_, run)| run).collect();
        Ok(Self { value: self.arranged(builder, order, shape)?, axes })
    }

    /// Gives the axes in `range` new sizes.
    pub fn reshaped(mut self, builder: &mut Builder, range: Range<usize>, sizes: &[Dim]) -> Result<Self> {
        let (own, merged) =
            (builder.shape(self.value)?, self.axes.get(range.clone()).context("no such axes")?.concat());
        let mut unused = merged.into_iter().filter(|&axis| !own[axis].is(1));
        let take = |size: &Dim| {
            let mut run = vec![];
            while !Dim::product(run.iter().map(|&axis| &own[axis])).same(size) {
                run.push(unused.next()?);
            }
            Some(run)
        };
        if let Some(regrouped) = sizes.iter().map(take).collect::<Option<Vec<_>>>().filter(|_| unused.next().is_none())
        {
            self.axes.splice(range, regrouped);
            return Ok(self);
        }
        let mut factors = self.factors(builder)?;
        factors.splice(range, sizes.iter().map(|size| vec![size.clone()]));
        let value = self.arranged(builder, 0..self.axes.len(), factors.concat())?;
        Ok(Self { value, axes: runs(factors.iter().map(Vec::len)) })
    }

    /// The elements laid out to broadcast against `leader`'s value.
    pub fn following(&self, builder: &mut Builder, leader: &Self) -> Result<Value> {
        let (mut shape, own) = (builder.shape(leader.value)?.to_vec(), self.shape(builder)?);
        for (merged, _) in leader.axes.iter().zip(own).filter(|(_, size)| size.is(1)) {
            merged.iter().for_each(|&axis| shape[axis] = Dim::Fixed(1));
        }
        let places = leader.axes.concat();
        let split = self.arranged(builder, 0..self.axes.len(), places.iter().map(|&at| shape[at].clone()).collect())?;
        Self::whole(builder, split)?.arranged(builder, (0..places.len()).sorted_by_key(|&axis| places[axis]), shape)
    }
}
