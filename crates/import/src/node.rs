//! One ONNX node as its translation sees it. Reading an attribute uses it up, so that none can be ignored in silence.

use crate::tensor::Reader;
use anyhow::{Context, Result, bail, ensure};
use qfuse_ir::{Builder, DType, Dim, Tensor, Value};
use std::ops::{Deref, DerefMut};
use tract_onnx::pb::attribute_proto::AttributeType;
use tract_onnx::pb::{AttributeProto, GraphProto};

/// Translations make nodes for each entry of a list of axes or sizes.
const LONGEST_LIST: usize = 1 << 16;

pub(crate) struct Node<'a, 'b> {
    pub builder: &'a mut Builder<'b>,
    pub inputs: Vec<Option<Value>>,
    pub outputs: Vec<String>,
    pub attributes: Vec<AttributeProto>,
    pub opset: i64,
    pub tensors: &'a mut Reader,
}

impl<'b> Deref for Node<'_, 'b> {
    type Target = Builder<'b>;

    fn deref(&self) -> &Builder<'b> {
        self.builder
    }
}

impl<'b> DerefMut for Node<'_, 'b> {
    fn deref_mut(&mut self) -> &mut Builder<'b> {
        self.builder
    }
}

/// Counts a negative axis from the end.
pub(crate) fn resolve(axis: i64, rank: usize) -> Result<usize> {
    let resolved = usize::try_from(if axis < 0 { axis + rank as i64 } else { axis }).ok();
    resolved.filter(|&resolved| resolved < rank).with_context(|| format!("axis {axis} is out of range for rank {rank}"))
}

fn within_limit(length: usize) -> Result<usize> {
    ensure!(length <= LONGEST_LIST, "it has a list of {length} axes or sizes, and the limit is {LONGEST_LIST}");
    Ok(length)
}

impl Node<'_, '_> {
    pub fn optional(&self, index: usize) -> Option<Value> {
        self.inputs.get(index).copied().flatten()
    }

    pub fn input(&self, index: usize) -> Result<Value> {
        self.optional(index).with_context(|| format!("input {index} is missing"))
    }

    pub fn wants_output(&self, index: usize) -> bool {
        self.outputs.get(index).is_some_and(|name| !name.is_empty())
    }

    fn take(&mut self, name: &str, kind: AttributeType) -> Result<Option<AttributeProto>> {
        let Some(position) = self.attributes.iter().position(|attribute| attribute.name == name) else {
            return Ok(None);
        };
        let attribute = self.attributes.remove(position);
        ensure!(attribute.r#type == i32::from(kind), "attribute '{name}' is not of type {}", kind.as_str_name());
        Ok(Some(attribute))
    }

    pub fn int(&mut self, name: &str) -> Result<Option<i64>> {
        Ok(self.take(name, AttributeType::Int)?.map(|attribute| attribute.i))
    }

    pub fn flag(&mut self, name: &str, default: bool) -> Result<bool> {
        Ok(self.int(name)?.map_or(default, |value| value != 0))
    }

    pub fn ints(&mut self, name: &str) -> Result<Option<Vec<i64>>> {
        Ok(self.take(name, AttributeType::Ints)?.map(|attribute| attribute.ints))
    }

    pub fn float(&mut self, name: &str) -> Result<Option<f32>> {
        Ok(self.take(name, AttributeType::Float)?.map(|attribute| attribute.f))
    }

    pub fn floats(&mut self, name: &str) -> Result<Option<Vec<f32>>> {
        Ok(self.take(name, AttributeType::Floats)?.map(|attribute| attribute.floats))
    }

    pub fn string(&mut self, name: &str) -> Result<Option<String>> {
        Ok(self.take(name, AttributeType::String)?.map(|attribute| String::from_utf8_lossy(&attribute.s).into()))
    }

    pub fn tensor_attribute(&mut self, name: &str) -> Result<Option<Tensor>> {
        let proto = self.take(name, AttributeType::Tensor)?.and_then(|attribute| attribute.t);
        proto.map(|proto| self.tensors.read(proto)).transpose()
    }

    pub fn graph(&mut self, name: &str) -> Result<GraphProto> {
        self.take(name, AttributeType::Graph)?
            .and_then(|attribute| attribute.g)
            .with_context(|| format!("it has no {name}"))
    }

    /// An attribute that names an element type. 0 stands for none.
    pub fn dtype(&mut self, name: &str) -> Result<Option<DType>> {
        self.int(name)?.filter(|&code| code != 0).map(crate::tensor::dtype).transpose()
    }

    /// The attribute `axis`, as an axis of `x`.
    pub fn axis(&mut self, x: Value, default: i64) -> Result<usize> {
        resolve(self.int("axis")?.unwrap_or(default), self.rank(x)?)
    }

    /// A list that older opsets have as an attribute and newer ones as an input, which must then be a constant.
    pub fn list(&mut self, name: &str, input: usize) -> Result<Option<Vec<i64>>> {
        let Some(value) = self.optional(input) else {
            return self.ints(name)?.map(|list| within_limit(list.len()).and(Ok(list))).transpose();
        };
        let tensor = self.constant(value).with_context(|| format!("its {name} must be constant"))?;
        self.length(value).map(|_| Some(tensor.to_i64()))
    }

    /// One element of a vector, as a vector.
    pub fn element(&mut self, vector: Value, index: usize) -> Result<Value> {
        let index = self.sizes([index])?;
        self.apply(qfuse_ir::Op::Gather(0), &[vector, index])
    }

    /// What `x` is a cast of, if it is one.
    pub fn before_cast(&self, x: Value) -> Option<Value> {
        matches!(self[x.node].op, qfuse_ir::Op::Cast(_)).then(|| self.operands(x.node)[0]).flatten()
    }

    /// The length of a vector, which must not depend on the call.
    pub fn length(&self, vector: Value) -> Result<usize> {
        within_limit(Dim::product(&self.shape(vector)?).size().context("the length of an input must be fixed")?)
    }

    /// Accepts attributes that cannot matter, such as those about element types that are not supported.
    pub fn ignore(&mut self, names: &[&str]) {
        self.attributes.retain(|attribute| !names.contains(&attribute.name.as_str()));
    }

    pub fn refuse_unread_attributes(&self) -> Result<()> {
        match self.attributes.first() {
            Some(attribute) => bail!("attribute '{}' is not supported", attribute.name),
            None => Ok(()),
        }
    }

    /// Translates with half-precision inputs widened to f32, and rounds the float results back once.
    pub fn in_f32(&mut self, translate: impl FnOnce(&mut Self) -> Result<Vec<Value>>) -> Result<Vec<Value>> {
        let mut narrow = None;
        for index in 0..self.inputs.len() {
            if let Some(value) = self.inputs[index].filter(|&value| self[value].dtype.is_half()) {
                narrow.get_or_insert(self[value].dtype);
                self.inputs[index] = Some(self.cast(value, DType::F32)?);
            }
        }
        let results = translate(self)?.into_iter();
        results
            .map(|value| {
                narrow.filter(|_| self[value].dtype == DType::F32).map_or(Ok(value), |to| self.cast(value, to))
            })
            .collect()
    }
}
