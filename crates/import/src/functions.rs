//! Replaces each call of a model's own function by the function's body.

use crate::{refuse_deep_nesting, undecodable};
use anyhow::{Context, Result, ensure};
use prost::Message;
use std::{cell::Cell, collections::HashMap};
use tract_onnx::pb::{AttributeProto, GraphProto, NodeProto};

/// Calls within calls can multiply a small file beyond any memory.
const MOST_BYTES: usize = 1 << 30;
const MOST_DEPTH: usize = 64;

/// The part of a model that is decoded again, because tract's form of a function lacks the attributes' defaults.
#[derive(Message)]
struct Library {
    #[prost(message, repeated, tag = "25")]
    functions: Vec<Function>,
}

#[derive(Message)]
struct Function {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(string, repeated, tag = "4")]
    inputs: Vec<String>,
    #[prost(string, repeated, tag = "5")]
    outputs: Vec<String>,
    #[prost(string, repeated, tag = "6")]
    attributes: Vec<String>,
    #[prost(message, repeated, tag = "7")]
    nodes: Vec<NodeProto>,
    #[prost(string, tag = "10")]
    domain: String,
    #[prost(message, repeated, tag = "11")]
    defaults: Vec<AttributeProto>,
}

/// `file` holds the model that `graph` is from.
pub(crate) fn inline(graph: &mut GraphProto, file: &[u8]) -> Result<()> {
    let library = Library::decode(file).map_err(undecodable)?;
    let mut inliner = Inliner { functions: HashMap::new(), calls: 0, bytes: Cell::new(0) };
    for function in &library.functions {
        let earlier = inliner.functions.insert((&function.domain, &function.name), function);
        ensure!(earlier.is_none(), "the function '{}' is overloaded, which is not supported", function.name);
    }
    inliner.expand(&mut graph.node, 0)
}

struct Inliner<'a> {
    functions: HashMap<(&'a str, &'a str), &'a Function>,
    calls: usize,
    bytes: Cell<usize>,
}

impl Inliner<'_> {
    fn expand(&mut self, nodes: &mut Vec<NodeProto>, depth: usize) -> Result<()> {
        for mut node in std::mem::take(nodes) {
            let Some(function) = self.functions.get(&(&node.domain[..], &node.op_type[..])).copied() else {
                for body in node.attribute.iter_mut().flat_map(|attribute| &mut attribute.g) {
                    self.expand(&mut body.node, depth + 1)?;
                }
                nodes.push(node);
                continue;
            };
            ensure!(depth < MOST_DEPTH, "the function '{}' calls itself, or is nested too deeply", function.name);
            self.calls += 1;
            if node.name.is_empty() {
                node.name = format!("{}_{}", node.op_type, self.calls);
            }
            let call = Call { function, node: &node, number: self.calls, bytes: &self.bytes };
            let mut body = call.body().with_context(|| format!("node '{}' ({})", node.name, node.op_type))?;
            self.expand(&mut body, depth + 1)?;
            nodes.append(&mut body);
        }
        Ok(())
    }
}

struct Call<'a> {
    function: &'a Function,
    node: &'a NodeProto,
    number: usize,
    /// What all calls have made so far.
    bytes: &'a Cell<usize>,
}

impl Call<'_> {
    fn body(&self) -> Result<Vec<NodeProto>> {
        let Self { function, node, .. } = *self;
        let fits = node.input.len() <= function.inputs.len() && node.output.len() <= function.outputs.len();
        ensure!(fits, "it has more inputs or outputs than its function");
        for AttributeProto { name, .. } in &node.attribute {
            let mut declared = function.attributes.iter().chain(function.defaults.iter().map(|default| &default.name));
            ensure!(declared.any(|own| own == name), "its function has no attribute '{name}'");
        }
        let mut nodes = function.nodes.clone();
        self.bind(&mut nodes)?;
        // A graph that is passed on as an attribute can gain levels with each call.
        refuse_deep_nesting(&nodes, 0)?;
        // A function may give back one of its inputs, so results cannot simply be renamed.
        for (own, output) in function.outputs.iter().zip(&node.output).filter(|(_, output)| !output.is_empty()) {
            self.count(size_of::<NodeProto>() + node.name.len())?;
            let (name, input, output) = (node.name.clone(), vec![self.renamed(own)?], vec![output.clone()]);
            nodes.push(NodeProto { name, op_type: "Identity".into(), input, output, ..Default::default() });
        }
        Ok(nodes)
    }

    fn count(&self, bytes: usize) -> Result<()> {
        self.bytes.set(self.bytes.get() + bytes);
        ensure!(self.bytes.get() <= MOST_BYTES, "the model's functions expand past the limit of {MOST_BYTES} bytes");
        Ok(())
    }

    fn renamed(&self, name: &str) -> Result<String> {
        let name = match self.function.inputs.iter().position(|input| input == name) {
            Some(index) => self.node.input.get(index).cloned().unwrap_or_default(),
            None if name.is_empty() => String::new(),
            None => format!("{}#{}/{name}", self.function.name, self.number),
        };
        self.count(size_of::<String>() + name.len()).and(Ok(name))
    }

    fn bind(&self, nodes: &mut [NodeProto]) -> Result<()> {
        for (index, node) in nodes.iter_mut().enumerate() {
            self.count(size_of::<NodeProto>() + node.encoded_len() + self.node.name.len())?;
            let own = if node.name.is_empty() { format!("{}_{index}", node.op_type) } else { node.name.clone() };
            node.name = format!("{}/{own}", self.node.name);
            for name in node.input.iter_mut().chain(&mut node.output) {
                *name = self.renamed(name)?;
            }
            let attributes = std::mem::take(&mut node.attribute).into_iter();
            node.attribute = attributes.filter_map(|own| self.given(own).transpose()).collect::<Result<_>>()?;
        }
        Ok(())
    }

    /// An attribute of the body as this call has it. One that refers to an absent attribute is absent too.
    fn given(&self, mut attribute: AttributeProto) -> Result<Option<AttributeProto>> {
        self.count(size_of::<AttributeProto>())?;
        if !attribute.ref_attr_name.is_empty() {
            let mut candidates = self.node.attribute.iter().chain(&self.function.defaults);
            let given = candidates.find(|given| given.name == attribute.ref_attr_name);
            self.count(given.map_or(0, Message::encoded_len))?;
            return Ok(given.map(|given| AttributeProto { name: attribute.name, ..given.clone() }));
        }
        if let Some(graph) = &mut attribute.g {
            let ports = graph.input.iter_mut().chain(&mut graph.output).map(|port| &mut port.name);
            for name in ports.chain(graph.initializer.iter_mut().map(|tensor| &mut tensor.name)) {
                *name = self.renamed(name)?;
            }
            self.bind(&mut graph.node)?;
        }
        Ok(Some(attribute))
    }
}
