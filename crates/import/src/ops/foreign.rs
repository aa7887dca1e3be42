//! Hands a node to tract.

use super::Results;
use crate::node::Node;
use anyhow::Result;
use itertools::Itertools;
use qfuse_fallback::Operand;
use qfuse_ir::{DType, Op, Value};
use std::sync::Arc;
use tract_onnx::pb::{AttributeProto, NodeProto};

/// An operand in the type that tract gets it in.
fn widened(n: &mut Node, operator: &str, x: Value) -> Result<Value> {
    match n[x].dtype {
        // In f32, the small terms of a transform drown in the rounding of the large ones.
        dtype if dtype.is_float() && operator == "DFT" => n.cast(x, DType::F64),
        dtype if dtype.is_half() => n.cast(x, DType::F32),
        _ => Ok(x),
    }
}

/// `operator` on the node's inputs.
pub(crate) fn translate(n: &mut Node, operator: &str, attribute: Vec<AttributeProto>) -> Results {
    let (dtype, inputs) = (n[n.input(0)?].dtype, n.inputs.clone().into_iter());
    let inputs: Vec<_> = inputs.map(|input| input.map(|x| widened(n, operator, x)).transpose()).try_collect()?;
    let operand = |value: Value| Operand { ty: n[value].clone(), value: n.constant(value).cloned() };
    let operands = inputs.iter().map(|input| input.map(operand)).collect_vec();
    let proto = NodeProto { op_type: operator.into(), output: n.outputs.clone(), attribute, ..Default::default() };
    let foreign = qfuse_fallback::define(proto, n.opset, &operands)?;
    let results = n.add(Op::Foreign(Arc::new(foreign)), &inputs)?;
    let narrowed = |y: Value| if dtype.is_float() && n[y].dtype.is_float() { n.cast(y, dtype) } else { Ok(y) };
    results.into_iter().map(narrowed).collect()
}
