//! The files that a model is read from, besides its own.

use crate::tensor::Reader;
use prost::Message;
use std::path::{Path, PathBuf};
use tract_onnx::pb::{GraphProto, ModelProto, NodeProto, SparseTensorProto, TensorProto};

fn parts(sparse: &SparseTensorProto) -> impl Iterator<Item = &TensorProto> {
    sparse.values.iter().chain(&sparse.indices)
}

fn in_nodes<'a>(nodes: &'a [NodeProto], found: &mut Vec<&'a TensorProto>) {
    for attribute in nodes.iter().flat_map(|node| &node.attribute) {
        found.extend(attribute.t.iter().chain(attribute.sparse_tensor.iter().flat_map(parts)));
        attribute.g.iter().for_each(|body| in_graph(body, found));
    }
}

fn in_graph<'a>(graph: &'a GraphProto, found: &mut Vec<&'a TensorProto>) {
    found.extend(graph.initializer.iter().chain(graph.sparse_initializer.iter().flat_map(parts)));
    in_nodes(&graph.node, found);
}

/// The external data that an ONNX file names. Anything else has none.
pub fn external_files(path: &Path) -> Vec<PathBuf> {
    let model = Reader::new(path).ok().and_then(|file| ModelProto::decode(file.model_file()).ok()).unwrap_or_default();
    let mut tensors = vec![];
    model.graph.iter().for_each(|graph| in_graph(graph, &mut tensors));
    model.functions.iter().for_each(|function| in_nodes(&function.node, &mut tensors));
    let entries = tensors.iter().flat_map(|tensor| &tensor.external_data);
    entries.filter(|entry| entry.key == "location").map(|entry| path.with_file_name(&entry.value)).collect()
}
