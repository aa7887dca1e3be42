//! Fixes a graph's sizes for one call. The builder then folds all shape arithmetic, as it does at import.

use crate::lower;
use crate::packed::{Choice, Chooser, Packed, Sequences};
use anyhow::{Context, Result};
use itertools::Itertools;
use qfuse_ir::{Builder, Dim, Engine, Graph, NodeId, Op, Port, Sizes, TensorView, Type, Value, Values};
use std::collections::HashMap;

pub(crate) struct Fixed<'a> {
    pub graph: Builder<'a>,
    pub inputs: Vec<Value>,
    pub outputs: Vec<Value>,
    /// For each of its nodes, the one that it came from.
    pub sources: Vec<NodeId>,
    /// For the attentions over packed tokens.
    pub sequences: HashMap<NodeId, Sequences>,
}

/// For each input, whether its elements and not only its shape decide a size.
pub(crate) fn sizing_inputs(graph: &Graph) -> Vec<bool> {
    let mut decides = vec![false; graph.nodes().len()];
    for node in graph.nodes().rev().filter(|&node| graph[node].op != Op::Shape) {
        for (position, operand) in graph.operands(node).into_iter().enumerate() {
            let is_needed = decides[node.index()] || graph[node].op.size_operands().contains(&position);
            operand.into_iter().for_each(|value| decides[value.node.index()] |= is_needed);
        }
    }
    graph.inputs().map(|(node, _)| decides[node.index()]).collect()
}

/// The tables of a choice follow the graph's own inputs.
pub(crate) fn fix<'a>(
    graph: &Graph,
    inputs: &[TensorView],
    choice: Option<(&Chooser, Choice)>,
    engine: &'a dyn Engine,
) -> Result<Fixed<'a>> {
    let ports = graph.inputs().map(|(_, port)| port.clone()).collect_vec();
    let symbols = |name: &str| Some(qfuse_runtime::symbol(&ports, inputs, name)?.1 as i64);
    let (mut given, mut builder) = (inputs.iter().zip(sizing_inputs(graph)), Builder::new(engine));
    let (mut values, mut sources) = (vec![], vec![]);
    let mut packed = choice
        .map(|(chooser, choice)| Packed::new(&mut builder, chooser, choice, &inputs[ports.len()..]))
        .transpose()?;
    let outputs = builder.copy(graph, |builder, node, operands| {
        let role = packed.as_ref().and_then(|packed| packed.role(node));
        let results = match (&graph[node].op, packed.as_mut().zip(role)) {
            (op, Some((packed, role))) => packed.add(builder, op, role, operands)?,
            (Op::Input(port), _) => {
                let (view, decides_sizes) = given.next().context("it is missing")?;
                let port = Port { name: port.name.clone(), ty: Type::new(view.dtype, view.shape.iter().copied()) };
                let results =
                    builder.add(if decides_sizes { Op::Constant(view.to_tensor()) } else { Op::Input(port) }, &[])?;
                values.push(results[0]);
                results
            }
            (Op::Sizes(sizes), _) => {
                let elements = sizes.elements.iter().map(|size| size.evaluate(&symbols).map(Dim::Fixed));
                let elements = elements.collect::<Option<_>>().context("a size cannot be computed")?;
                Values::from_slice(&[builder.integers(Sizes { elements, ..*sizes })?])
            }
            (op @ Op::Attention(how), _) if !lower::fits_attention(builder, how, operands) => {
                builder.expand(op.clone(), operands)?
            }
            (op, _) => builder.add(op.clone(), operands)?,
        };
        sources.resize(builder.nodes().len(), node);
        Ok(results)
    })?;
    let mut finished = vec![];
    for ((_, original), (_, value)) in graph.outputs.iter().zip(outputs) {
        finished.push(packed.as_ref().map_or(Ok(value), |packed| packed.output(&mut builder, *original, value))?);
        sources.resize(builder.nodes().len(), original.node);
    }
    let (tables, sequences) = packed.map(|packed| (packed.tables, packed.sequences)).unwrap_or_default();
    Ok(Fixed { graph: builder, inputs: [values, tables].concat(), outputs: finished, sources, sequences })
}
