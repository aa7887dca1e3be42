//! The terms on which an operator may run on tract, which itself ignores whatever it does not know.

use crate::model::Operand;
use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use qfuse_ir::{DType, Dim, Shape, Type, infer::broadcast};
use std::ops::RangeInclusive;
use tract_onnx::pb::{AttributeProto, NodeProto};

pub struct Checked {
    pub operator: &'static str,
    pub opsets: RangeInclusive<i64>,
    /// Of the first operand.
    pub types: &'static [DType],
    /// Each is a name, or `name=a|b` if only some values are allowed.
    pub attributes: &'static [&'static str],
    /// Operands that must be absent.
    pub(crate) without: &'static [usize],
    /// Operands whose elements tract needs in order to make a model.
    pub(crate) parameters: &'static [usize],
    /// Each one's element type, unless it is the first operand's, and its shape.
    pub(crate) results: &'static [(Option<DType>, Form)],
    /// Refuses the combinations that tract gets wrong.
    pub(crate) guard: fn(&Candidate) -> Result<()>,
}

/// What is known of a result's shape without asking tract.
#[derive(Clone, Copy)]
pub(crate) enum Form {
    /// The first operand's shape.
    Same,
    /// The first operand's rank, and this many of its leading sizes.
    Keeps(usize),
    Broadcast,
    Rank(usize),
    RankFrom(fn(&Candidate) -> Option<usize>),
}

pub(crate) struct Candidate<'a> {
    node: &'a NodeProto,
    operands: &'a [Option<Operand>],
}

impl Candidate<'_> {
    pub fn attribute(&self, name: &str) -> Option<&AttributeProto> {
        self.node.attribute.iter().find(|attribute| attribute.name == name)
    }

    pub fn ints(&self, name: &str) -> &[i64] {
        self.attribute(name).map_or(&[], |attribute| &attribute.ints)
    }

    pub fn text(&self, name: &str) -> &[u8] {
        self.attribute(name).map_or(&[], |attribute| &attribute.s)
    }

    pub fn is_set(&self, flag: &str) -> bool {
        self.attribute(flag).is_some_and(|attribute| attribute.i != 0)
    }

    pub fn operand(&self, index: usize) -> Option<&Operand> {
        self.operands.get(index)?.as_ref()
    }

    pub fn shape(&self, index: usize) -> Option<&Shape> {
        self.operand(index)?.ty.shape.as_ref()
    }

    fn result_shape(&self, form: Form) -> Result<Option<Shape>> {
        let open =
            |kept: &[Dim], rank: usize| kept.iter().cloned().pad_using(rank, |_| Dim::Unknown).take(rank).collect();
        Ok(match form {
            Form::Same => self.shape(0).cloned(),
            Form::Keeps(kept) => self.shape(0).map(|shape| open(&shape[..kept.min(shape.len())], shape.len())),
            Form::Broadcast => self.shape(0).zip(self.shape(1)).map(|(a, b)| broadcast(a, b)).transpose()?,
            Form::Rank(rank) => Some(open(&[], rank)),
            Form::RankFrom(rank) => rank(self).map(|rank| open(&[], rank)),
        })
    }
}

impl Checked {
    fn admit_attribute(&self, attribute: &AttributeProto) -> Result<()> {
        let name = attribute.name.as_str();
        let value = match &attribute.s[..] {
            [] => attribute.i.to_string(),
            text => String::from_utf8_lossy(text).into(),
        };
        for allowed in self.attributes {
            match allowed.split_once('=') {
                Some((own, values)) if own == name => {
                    ensure!(values.split('|').contains(&&value[..]), "its {name} is {value}");
                    return Ok(());
                }
                None if *allowed == name => return Ok(()),
                _ => {}
            }
        }
        bail!("attribute '{name}' is not supported")
    }

    /// The types of the node's results, if it meets the terms.
    pub(crate) fn admit(&self, node: &NodeProto, opset: i64, operands: &[Option<Operand>]) -> Result<Vec<Type>> {
        let candidate = Candidate { node, operands };
        ensure!(self.opsets.contains(&opset), "its opset is {opset}");
        let dtype = candidate.operand(0).context("input 0 is missing")?.ty.dtype;
        ensure!(self.types.contains(&dtype), "its input has type {}", dtype.onnx_name());
        node.attribute.iter().try_for_each(|attribute| self.admit_attribute(attribute))?;
        if let Some(index) = self.without.iter().find(|&&index| candidate.operand(index).is_some()) {
            bail!("it has an input {index}");
        }
        (self.guard)(&candidate)?;
        let count = node.output.len();
        let results = self.results.get(..count).with_context(|| format!("it has {count} outputs"))?;
        let result = |&(own, form): &(Option<DType>, Form)| {
            Ok(Type { dtype: own.unwrap_or(dtype), shape: candidate.result_shape(form)?, elements: None })
        };
        results.iter().map(result).collect()
    }
}
