//! Turns an ONNX node into a foreign operator, at compile time.

use crate::contain::on_one_node;
use crate::model::{Definition, Operand, Symbols};
use crate::rule::Form;
use anyhow::{Context, Result};
use itertools::Itertools;
use prost::Message;
use qfuse_ir::{Dim, Foreign};
use tract_onnx::pb::NodeProto;

/// Refuses a node of the standard domain unless its form is on the checked list.
/// Of `node`, only the operator, the attributes and the number of outputs count.
pub fn define(mut node: NodeProto, opset: i64, operands: &[Option<Operand>]) -> Result<Foreign> {
    let checked = crate::checked::terms_of(&node.op_type)?;
    let count = node.output.iter().rposition(|name| !name.is_empty()).map_or(1, |last| last + 1);
    node.output = (0..count).map(|index| format!("result{index}")).collect();
    let name = |(index, operand): (usize, &Option<_>)| operand.as_ref().map(|_| format!("operand{index}"));
    node.input = operands.iter().enumerate().map(name).map(Option::unwrap_or_default).collect();
    let mut results = checked.admit(&node, opset, operands).context("tract is not known to run it")?;

    let has_value = |operand: &Option<Operand>| operand.as_ref().is_some_and(|operand| operand.value.is_some());
    let definition = Definition {
        node,
        opset,
        constants: operands.iter().positions(has_value).map(|index| index as u64).collect(),
        parameters: checked.parameters.iter().map(|&index| index as u64).collect(),
        is_optimized: !matches!(checked.results, [(_, Form::Broadcast)]),
    };
    let is_settled = |&index: &usize| operands.get(index).is_none_or(|operand| operand.is_none() || has_value(operand));
    if checked.parameters.iter().all(is_settled) {
        let mut symbols = Symbols::default();
        let inferred = on_one_node(|| {
            let model = definition.model(operands, &mut symbols)?;
            let shape = |index| Ok(model.output_fact(index)?.shape.iter().map(|size| symbols.size(size)).collect_vec());
            (0..count).map(shape).collect::<Result<Vec<_>>>()
        });
        // With open sizes, tract may fail to prove what holds in every call.
        let is_fixed = operands.iter().flatten().all(|operand| operand.ty.fixed_shape().is_some());
        let inferred = if is_fixed { inferred? } else { inferred.unwrap_or_default() };
        for (result, inferred) in results.iter_mut().zip(inferred) {
            let declared = result.shape.get_or_insert_with(|| vec![Dim::Unknown; inferred.len()].into());
            let open = declared.iter_mut().zip(inferred).filter(|(declared, _)| **declared == Dim::Unknown);
            // A size such as `length - 2` stands for zero where it would be negative.
            open.filter(|(_, size)| size.never_negative()).for_each(|(declared, size)| *declared = size);
        }
    }
    Ok(Foreign { operator: checked.operator.into(), definition: definition.encode_to_vec(), results })
}
