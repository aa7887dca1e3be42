//! Walks ONNX graphs, nested ones too, and keeps track of what each name means.

use crate::control::{self, Control};
use crate::node::Node;
use crate::{nested, ops, tensor};
use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use qfuse_ir::{Builder, Dim, Engine, Graph, Op, Origin, Port, Type, Value};
use std::collections::{BTreeSet, HashMap, HashSet};
use tract_onnx::pb::tensor_shape_proto::dimension::Value as Size;
use tract_onnx::pb::{GraphProto, NodeProto, ValueInfoProto, type_proto};

pub(crate) type Names = HashMap<String, Value>;
pub(crate) type Outputs = Vec<(String, Value)>;

pub(crate) struct Importer<'a> {
    pub opset: i64,
    pub tensors: &'a mut tensor::Reader,
    /// Module paths by node name.
    pub modules: HashMap<String, std::sync::Arc<str>>,
    pub nodes_seen: u32,
    /// How often the body of a loop has been translated.
    pub turns: usize,
}

fn input_type(input: &ValueInfoProto) -> Result<Type> {
    let kind = input.r#type.as_ref().and_then(|ty| ty.value.as_ref());
    let type_proto::Value::TensorType(tensor) = kind.context("it is not a tensor")?;
    let size = |axis: usize, size: &Option<Size>| match size {
        Some(Size::DimValue(size @ 0..)) => Dim::Fixed(*size),
        // Converters write "?" or "-1" for any open size, without meaning that those are equal.
        Some(Size::DimParam(name)) if !matches!(name.as_str(), "" | "?" | "-1" | "None") => Dim::symbol(name),
        _ => Dim::symbol(&format!("{}_axis{axis}", input.name)),
    };
    let shape = tensor
        .shape
        .as_ref()
        .map(|shape| shape.dim.iter().enumerate().map(|(axis, dim)| size(axis, &dim.value)).collect());
    Ok(Type { dtype: tensor::dtype(tensor.elem_type.into())?, shape, elements: None })
}

/// The names that a node reads, its nested graphs' captures included.
fn reads(node: &NodeProto) -> BTreeSet<&str> {
    node.input
        .iter()
        .map(String::as_str)
        .filter(|name| !name.is_empty())
        .chain(nested(node).flat_map(captures))
        .collect()
}

fn captures(graph: &GraphProto) -> Vec<&str> {
    let own: HashSet<&String> = graph
        .node
        .iter()
        .flat_map(|node| &node.output)
        .chain(graph.initializer.iter().map(|tensor| &tensor.name))
        .chain(graph.input.iter().map(|input| &input.name))
        .collect();
    let read = graph.node.iter().flat_map(reads).chain(graph.output.iter().map(|output| output.name.as_str()));
    read.filter(|name| !own.contains(&name.to_string())).collect()
}

impl Importer<'_> {
    pub fn model(&mut self, graph: GraphProto, engine: &dyn Engine) -> Result<Graph> {
        let (mut builder, mut names) = (Builder::new(engine), Names::new());
        // Older exporters list the weights among the inputs too.
        let weights: HashSet<&String> = graph.initializer.iter().map(|tensor| &tensor.name).collect();
        for input in graph.input.iter().filter(|input| !weights.contains(&input.name)) {
            let value =
                input_type(input).and_then(|ty| builder.apply(Op::Input(Port { name: input.name.clone(), ty }), &[]));
            let value = value.with_context(|| format!("input '{}'", input.name))?;
            ensure!(names.insert(input.name.clone(), value).is_none(), "two inputs are named '{}'", input.name);
        }
        let outputs = self.body(&mut builder, graph, names)?;
        ensure!(!outputs.is_empty(), "it has no outputs");
        Ok(builder.finish(outputs.into_iter().unique().collect()))
    }

    pub fn body(&mut self, builder: &mut Builder, graph: GraphProto, mut names: Names) -> Result<Outputs> {
        ensure!(graph.sparse_initializer.is_empty(), "sparse initializers are not supported");
        for proto in graph.initializer {
            names.insert(proto.name.clone(), builder.tensor(self.tensors.read(proto)?)?);
        }
        // Editing tools leave nodes out of order, so each waits for the names that it reads.
        let mut waiting: HashMap<String, Vec<NodeProto>> = HashMap::new();
        let mut ready = graph.node.into_iter().rev().collect_vec();
        while let Some(node) = ready.pop() {
            let missing = reads(&node).into_iter().find(|name| !names.contains_key(*name)).map(String::from);
            if let Some(missing) = missing {
                waiting.entry(missing).or_default().push(node);
                continue;
            }
            let (outputs, label) = (node.output.clone(), format!("node '{}' ({})", node.name, node.op_type));
            let values = self.node(builder, node, &names).with_context(|| label.clone())?;
            ensure!(outputs.iter().skip(values.len()).all(String::is_empty), "{label} has too many outputs");
            for (name, value) in outputs.into_iter().zip(values).filter(|(name, _)| !name.is_empty()) {
                ready.extend(waiting.remove(&name).into_iter().flatten().rev());
                names.insert(name, value);
            }
        }
        let promised: HashSet<&String> = waiting.values().flatten().flat_map(|node| &node.output).collect();
        if let Some((name, nodes)) = waiting.iter().min_by_key(|(name, _)| (promised.contains(name), *name)) {
            bail!("node '{}' reads '{name}', which nothing before it defines", nodes[0].name);
        }
        let output = |ValueInfoProto { name, .. }| match names.get(&name) {
            Some(value) => Ok((name, *value)),
            None => bail!("nothing defines the output '{name}'"),
        };
        graph.output.into_iter().map(output).collect()
    }

    fn node(&mut self, builder: &mut Builder, proto: NodeProto, names: &Names) -> Result<Vec<Value>> {
        builder.origin = Origin { nodes: [(self.nodes_seen, proto.name.as_str().into())].into(), ..Origin::default() };
        builder.origin.modules.extend(self.modules.get(&proto.name).cloned());
        self.nodes_seen += 1;
        let captured = nested(&proto)
            .flat_map(captures)
            .sorted()
            .dedup()
            .map(|name| (name.to_string(), names[name]))
            .collect_vec();
        let inputs = proto.input.iter().map(|name| names.get(name).copied().filter(|_| !name.is_empty())).collect();
        let mut node = Node {
            builder,
            inputs,
            outputs: proto.output,
            attributes: proto.attribute,
            opset: self.opset,
            tensors: self.tensors,
        };
        if control::has(&proto.domain, &proto.op_type) {
            let control = Control::read(&mut node, &proto.op_type)?;
            node.refuse_unread_attributes()?;
            return self.control(builder, control, captured);
        }
        ops::translate(&mut node, &proto.domain, &proto.op_type)
    }
}
