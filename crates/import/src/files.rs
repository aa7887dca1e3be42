//! The files that a model is read from, besides its own.
//!
//! These messages have only the fields that lead to external data, so decoding steps over the weights.

use crate::tensor::Reader;
use prost::Message;
use std::path::{Path, PathBuf};
use tract_onnx::pb::StringStringEntryProto;

#[derive(Message)]
struct Model {
    #[prost(message, optional, tag = "7")]
    graph: Option<Graph>,
    #[prost(message, repeated, tag = "25")]
    functions: Vec<Function>,
}

#[derive(Message)]
struct Function {
    #[prost(message, repeated, tag = "7")]
    nodes: Vec<Node>,
}

#[derive(Message)]
struct Graph {
    #[prost(message, repeated, tag = "1")]
    nodes: Vec<Node>,
    #[prost(message, repeated, tag = "5")]
    initializers: Vec<Tensor>,
    #[prost(message, repeated, tag = "15")]
    sparse_initializers: Vec<Sparse>,
}

#[derive(Message)]
struct Node {
    #[prost(message, repeated, tag = "5")]
    attributes: Vec<Attribute>,
}

#[derive(Message)]
struct Attribute {
    #[prost(message, optional, tag = "5")]
    tensor: Option<Tensor>,
    #[prost(message, optional, tag = "6")]
    body: Option<Graph>,
    #[prost(message, optional, tag = "22")]
    sparse: Option<Sparse>,
}

#[derive(Message)]
struct Sparse {
    #[prost(message, optional, tag = "1")]
    values: Option<Tensor>,
    #[prost(message, optional, tag = "2")]
    indices: Option<Tensor>,
}

#[derive(Message)]
struct Tensor {
    #[prost(message, repeated, tag = "13")]
    external_data: Vec<StringStringEntryProto>,
}

fn parts(sparse: &Sparse) -> impl Iterator<Item = &Tensor> {
    sparse.values.iter().chain(&sparse.indices)
}

fn in_nodes<'a>(nodes: &'a [Node], found: &mut Vec<&'a Tensor>) {
    for attribute in nodes.iter().flat_map(|node| &node.attributes) {
        found.extend(attribute.tensor.iter().chain(attribute.sparse.iter().flat_map(parts)));
        attribute.body.iter().for_each(|body| in_graph(body, found));
    }
}

fn in_graph<'a>(graph: &'a Graph, found: &mut Vec<&'a Tensor>) {
    found.extend(graph.initializers.iter().chain(graph.sparse_initializers.iter().flat_map(parts)));
    in_nodes(&graph.nodes, found);
}

/// The external data that an ONNX file names. Anything else has none.
pub fn external_files(path: &Path) -> Vec<PathBuf> {
    let model = Reader::new(path).ok().and_then(|file| Model::decode(file.model_file()).ok()).unwrap_or_default();
    let mut tensors = vec![];
    model.graph.iter().for_each(|graph| in_graph(graph, &mut tensors));
    model.functions.iter().for_each(|function| in_nodes(&function.nodes, &mut tensors));
    let entries = tensors.iter().flat_map(|tensor| &tensor.external_data);
    entries.filter(|entry| entry.key == "location").map(|entry| path.with_file_name(&entry.value)).collect()
}
