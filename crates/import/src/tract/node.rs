//! One tract node as its translation sees it.

use super::types;
use super::view::View;
use anyhow::{Context, Result};
use qfuse_ir::{Builder, DType, Dim, Value};
use tract_nnef::prelude::TypedNode;

pub(super) type Translation = fn(&mut Node) -> Result<View>;

pub(super) struct Node<'a, 'b> {
    pub builder: &'a mut Builder<'b>,
    pub source: &'a TypedNode,
    pub inputs: Vec<View>,
}

impl<'a> Node<'a, '_> {
    pub fn op<T: tract_nnef::internal::Op>(&self) -> Result<&'a T> {
        self.source.op_as().context("this form of it is not supported")
    }

    pub fn input(&self, index: usize) -> Result<View> {
        self.inputs.get(index).cloned().with_context(|| format!("input {index} is missing"))
    }

    /// An input with the axes that tract sees.
    pub fn plain(&mut self, index: usize) -> Result<Value> {
        self.input(index)?.plain(self.builder)
    }

    pub fn declared_shape(&self) -> Result<Vec<Dim>> {
        types::dims(&self.source.outputs[0].fact.shape)
    }

    /// Whether the graph's inputs decide a size. tract makes up symbols for those that it cannot work out.
    pub fn binds(&self, size: &Dim) -> bool {
        let given = || self.builder.inputs().flat_map(|(_, port)| port.ty.shape.iter().flatten());
        let is_given = |name: &str| given().filter_map(Dim::as_symbol).any(|symbol| **symbol == *name);
        size.evaluate(&|name| is_given(name).then_some(1)).is_some()
    }

    pub fn declared_type(&self) -> Result<DType> {
        types::dtype(self.source.outputs[0].fact.datum_type)
    }

    pub fn cast_to_declared(&mut self, view: View) -> Result<View> {
        Ok(view.holding(self.builder.cast(view.value, self.declared_type()?)?))
    }

    /// An input with half precision widened to f32.
    pub fn widened(&mut self, index: usize) -> Result<View> {
        let x = self.input(index)?;
        let is_half = self.builder[x.value].dtype.is_half();
        Ok(if is_half { x.holding(self.builder.cast(x.value, DType::F32)?) } else { x })
    }
}
