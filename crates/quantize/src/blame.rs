//! Finds how much of the error each unit causes, by quantizing one at a time in an otherwise float model.

use crate::activations::activations;
use crate::compare::{Padding, Probe, noise, worst};
use anyhow::{Context, Result};
use qfuse_ir::fused::{Attention, Form, Linear};
use qfuse_ir::{Binary, Builder, DType, Engine, Graph, NodeId, Op, Port, Products, Tensor, Type, Value, Values};
use std::collections::HashMap;

const SWITCH: &str = "\0unit";

/// The noise over the signal in the worst output, for each unit that `quantized` builds a form of.
/// One graph holds both forms of every unit and a switch, so the weights are packed once.
pub(crate) fn each_alone(
    graph: &Graph,
    probes: &[Probe],
    engine: &dyn Engine,
    mut quantized: impl FnMut(&mut Builder, NodeId, &[Option<Value>]) -> Result<Option<Values>>,
) -> Result<Vec<(NodeId, f64)>> {
    let (mut builder, mut units) = (Builder::new(engine), vec![]);
    let switch = builder.apply(Op::Input(Port { name: SWITCH.into(), ty: Type::new(DType::I64, [0usize; 0]) }), &[])?;
    let switched = builder.rebuild(graph, |builder, node, operands| {
        let exact = builder.add(graph[node].op.clone(), operands)?;
        let Some(rounded) = quantized(builder, node, operands)? else { return Ok(exact) };
        let is_on = builder.with_number(Binary::Equal, switch, units.len() as f32)?;
        units.push(node);
        rounded
            .into_iter()
            .zip(exact)
            .map(|(rounded, exact)| builder.apply(Op::Where, &[is_on, rounded, exact]))
            .collect()
    })?;
    let (run, padding) = (engine.prepare(&switched)?, Padding::new(graph));
    let alone = |(index, node): (usize, NodeId)| {
        let switch = [(SWITCH.to_string(), Tensor::scalar(index as i64))];
        Ok((node, worst(&noise(&padding, probes, |feed| run(&[feed, &switch[..]].concat()))?)))
    };
    units.into_iter().enumerate().map(alone).collect()
}

/// The same for the quantized kernels of a compiled graph. They are put, with their very codes, into the recognised
/// float graph in the place of the kernels that cover the same ONNX nodes. Each float node comes with its compiled twin.
pub fn kernels_of(
    compiled: &Graph,
    float: &Graph,
    probes: &[Probe],
    engine: &dyn Engine,
) -> Result<Vec<([NodeId; 2], f64)>> {
    let key = |graph: &Graph, node: NodeId| (std::mem::discriminant(&graph[node].op), graph[node].origin.nodes.clone());
    let twins: HashMap<_, NodeId> = compiled.nodes().map(|node| (key(compiled, node), node)).collect();
    let noises = each_alone(float, probes, engine, |builder, node, operands| {
        let twin = twins.get(&key(float, node)).filter(|_| !float[node].origin.nodes.is_empty());
        twin.map_or(Ok(None), |&twin| graft(builder, compiled, twin, &float[node].op, operands))
    })?;
    Ok(noises.into_iter().map(|(node, noise)| ([node, twins[&key(float, node)]], noise)).collect())
}

/// What made the codes that a layer reads, with its smoothing or its fixed scale.
fn quantizer_of(compiled: &Graph, layer: NodeId) -> Result<(Op, Option<Tensor>)> {
    let operands = compiled.operands(layer);
    let scales = operands[4].context("its codes have no scale")?;
    if operands[0].is_some_and(|codes| compiled[codes].dtype == DType::E4M3) {
        let fixed = compiled.constant(scales).filter(|scale| scale.count() == 1).cloned();
        return Ok((if fixed.is_some() { Op::Quantize(DType::E4M3) } else { Op::QuantizeFp8 }, fixed));
    }
    // The scales come straight from the quantizer, whose last operand is its smoothing, or from a choice of its tokens.
    let mut source = scales.node;
    while matches!(compiled[source].op, Op::Gather(_) | Op::Slice { .. }) {
        source = compiled.operands(source)[0].context("it chooses from nothing")?.node;
    }
    let op = compiled[source].op.ending().map_or(compiled[source].op.clone(), |ending| ending.op());
    let smoothing = compiled.operands(source).last().copied().flatten().and_then(|value| compiled.constant(value));
    Ok((if op == Op::QuantizeRotated { op } else { Op::QuantizeTokens }, smoothing.cloned()))
}

fn graft(
    builder: &mut Builder,
    compiled: &Graph,
    twin: NodeId,
    float: &Op,
    operands: &[Option<Value>],
) -> Result<Option<Values>> {
    let (theirs, mut operands) = (compiled.operands(twin), operands.to_vec());
    let copy = |builder: &mut Builder, value: Option<Value>| {
        value.and_then(|value| compiled.constant(value)).map(|tensor| builder.tensor(tensor.clone())).transpose()
    };
    let is_coded = |position: usize| theirs[position].is_some_and(|value| compiled[value].dtype != DType::F32);
    let (op, taken) = match (float, &compiled[twin].op) {
        (Op::Attention(own), Op::Attention(how))
            if own.products == Products::Float && how.products != Products::Float =>
        {
            (Op::Attention(Attention { products: how.products, ..own.clone() }), vec![4, 5, 6, 7])
        }
        (Op::Lookup, _) | (Op::Embed(_), _) => {
            // Terms that the float model has in codes too are not the quantizer's doing.
            let is_ours = |&table: &usize| {
                is_coded(table)
                    && operands[table]
                        .and_then(|own| builder.constant(own))
                        .is_some_and(|own| own.dtype() == DType::F32)
            };
            let tables = (0..theirs.len().min(12)).step_by(4).filter(is_ours);
            (float.clone(), tables.flat_map(|table| [table, table + 2, table + 3]).collect())
        }
        (Op::Linear(own), Op::Linear(how)) if is_coded(0) && operands[4].is_none() && own.form != Form::Blocks => {
            let (quantizer, factors) = quantizer_of(compiled, twin)?;
            let x = operands[0].context("it has no input")?;
            let tokens = activations(builder, x, [own.form, how.form], quantizer, factors)?;
            [0, 4, 5].into_iter().zip(tokens).for_each(|(position, value)| operands[position] = Some(value));
            (Op::Linear(Linear { form: how.form, ..own.clone() }), vec![1, 6, 7])
        }
        _ => return Ok(None),
    };
    for &position in &taken {
        operands[position] = copy(builder, theirs[position])?;
    }
    (!taken.is_empty()).then(|| builder.add(op, &operands)).transpose()
}
