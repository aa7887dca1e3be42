//! `If`, `Loop` and `Scan`, whose attributes are graphs.

mod loops;

use crate::node::Node;
use crate::scope::{Importer, Names, Outputs};
use anyhow::Result;
use loops::Loop;
use qfuse_ir::{Bodies, Builder, DType, Dim, Op, Port, Shape, Type, Value};
use std::sync::Arc;
use tract_onnx::pb::GraphProto;

pub(crate) const OPERATORS: [&str; 3] = ["If", "Loop", "Scan"];

/// A formula names a symbol of a nested graph, whose own formulas may repeat that name many times.
const LONGEST_FORMULA: usize = 4096;

pub(crate) fn has(domain: &str, operator: &str) -> bool {
    crate::is_standard(domain) && OPERATORS.contains(&operator)
}

/// One of the operators, with its inputs and attributes read.
pub(crate) enum Control {
    If { condition: Value, bodies: Box<[GraphProto; 2]> },
    Loop(Box<Loop>),
}

impl Control {
    pub fn read(n: &mut Node, operator: &str) -> Result<Self> {
        if operator == "If" {
            let bodies = Box::new([n.graph("then_branch")?, n.graph("else_branch")?]);
            return Ok(Self::If { condition: n.input(0)?, bodies });
        }
        Ok(Self::Loop(Box::new(Loop::read(n, operator == "Scan")?)))
    }
}

/// A size as a nested graph has it. An open one becomes a symbol there, which the graph's own inputs bind.
fn inner_size(name: &str, axis: usize, size: &Dim) -> Dim {
    match (size, size.to_string()) {
        (Dim::Fixed(_), _) => size.clone(),
        (Dim::Symbolic(_), formula) if formula.len() <= LONGEST_FORMULA => Dim::symbol(&formula),
        _ => Dim::symbol(&format!("{name}_axis{axis}")),
    }
}

fn input(builder: &mut Builder, name: &str, dtype: DType, shape: Option<&Shape>) -> Result<Value> {
    let shape = shape.map(|shape| shape.iter().enumerate().map(|(axis, size)| inner_size(name, axis, size)).collect());
    builder.apply(Op::Input(Port { name: name.into(), ty: Type { dtype, shape, elements: None } }), &[])
}

/// Captured constants are copied in, and the other captures become inputs.
fn capture(builder: &mut Builder, outer: &Builder, captured: &Outputs) -> Result<Names> {
    let copy = |(name, value): &(String, Value)| {
        let copy = match outer.constant(*value) {
            Some(tensor) => builder.tensor(tensor.clone()),
            None => input(builder, name, outer[*value].dtype, outer[*value].shape.as_ref()),
        };
        Ok((name.clone(), copy?))
    };
    captured.iter().map(copy).collect()
}

fn passed(builder: &Builder, captured: &Outputs) -> Vec<Option<Value>> {
    captured.iter().map(|(_, value)| *value).filter(|&value| builder.constant(value).is_none()).map(Some).collect()
}

impl Importer<'_> {
    pub fn control(&mut self, builder: &mut Builder, control: Control, captured: Outputs) -> Result<Vec<Value>> {
        match control {
            Control::If { condition, bodies } => self.branch(builder, condition, *bodies, captured),
            Control::Loop(how) => self.repeat(builder, &how, captured),
        }
    }

    fn branch(
        &mut self,
        builder: &mut Builder,
        condition: Value,
        [then, otherwise]: [GraphProto; 2],
        captured: Outputs,
    ) -> Result<Vec<Value>> {
        if let Some([Dim::Fixed(holds)]) = builder[condition].elements.as_deref() {
            let taken = if *holds != 0 { then } else { otherwise };
            let outputs = self.body(builder, taken, captured.into_iter().collect())?;
            return Ok(outputs.into_iter().map(|(_, value)| value).collect());
        }
        let mut closure = |graph| {
            let mut inner = builder.nested();
            let names = capture(&mut inner, builder, &captured)?;
            self.body(&mut inner, graph, names).map(|outputs| inner.finish(outputs))
        };
        let graphs = [closure(then)?, closure(otherwise)?];
        let operands = [vec![Some(condition)], passed(builder, &captured)].concat();
        Ok(builder.add(Op::If(Bodies(Arc::new(graphs))), &operands)?.to_vec())
    }
}
