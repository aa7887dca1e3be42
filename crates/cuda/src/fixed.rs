//! Fixes a graph's sizes for one call. The builder then folds all shape arithmetic, as it does at import.

use crate::lower;
use anyhow::{Context, Result};
use itertools::Itertools;
use qfuse_ir::{Builder, DType, Engine, Graph, NodeId, Op, Port, Tensor, TensorView, Type, Value};
use qfuse_ir::{Element, with_element};

pub(crate) struct Fixed<'a> {
    pub graph: Builder<'a>,
    pub inputs: Vec<Value>,
    pub outputs: Vec<Value>,
    /// For each of its nodes, the one that it came from.
    pub sources: Vec<NodeId>,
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

fn integers(dtype: DType, shape: &[usize], values: &[i64]) -> Tensor {
    with_element!(dtype, |T| Tensor::new(shape, values.iter().map(|&value| T::from_i64(value)).collect()))
}

pub(crate) fn fix<'a>(graph: &Graph, inputs: &[TensorView], engine: &'a dyn Engine) -> Result<Fixed<'a>> {
    let ports = graph.inputs().map(|(_, port)| port.clone()).collect_vec();
    let symbols = |name: &str| Some(qfuse_runtime::symbol(&ports, inputs, name)?.1 as i64);
    let (mut given, mut builder) = (inputs.iter().zip(sizing_inputs(graph)), Builder::new(engine));
    let (mut values, mut sources) = (vec![], vec![]);
    let outputs = builder.copy(graph, |builder, node, operands| {
        let results = match &graph[node].op {
            Op::Input(port) => {
                let (view, decides_sizes) = given.next().context("it is missing")?;
                let port = Port { name: port.name.clone(), ty: Type::new(view.dtype, view.shape.iter().copied()) };
                let results = builder.add(if decides_sizes { Op::Constant(view.to_tensor()) } else { Op::Input(port) }, &[])?;
                values.push(results[0]);
                results
            }
            Op::Sizes(sizes) => {
                let elements: Option<Vec<i64>> = sizes.elements.iter().map(|size| size.evaluate(&symbols)).collect();
                let elements = elements.context("a size cannot be computed")?;
                let shape = if sizes.scalar { &[][..] } else { &[elements.len()] };
                builder.add(Op::Constant(integers(sizes.dtype, shape, &elements)), &[])?
            }
            op @ Op::Attention(how) if !lower::fits_attention(builder, how, operands) => builder.expand(op.clone(), operands)?,
            op => builder.add(op.clone(), operands)?,
        };
        sources.resize(builder.nodes().len(), node);
        Ok(results)
    })?;
    Ok(Fixed { graph: builder, inputs: values, outputs: outputs.into_iter().map(|(_, value)| value).collect(), sources })
}
