//! The PyTorch module that each node came from. tract's form of a node lacks the metadata that says so.

use prost::Message;
use std::{collections::HashMap, sync::Arc};

const SCOPES: &str = "pkg.torch.onnx.name_scopes";

#[derive(Message)]
struct Model {
    #[prost(message, optional, tag = "7")]
    graph: Option<Graph>,
}

#[derive(Message)]
struct Graph {
    #[prost(message, repeated, tag = "1")]
    nodes: Vec<Node>,
}

#[derive(Message)]
struct Node {
    #[prost(string, tag = "3")]
    name: String,
    #[prost(btree_map = "string, string", tag = "9")]
    metadata: std::collections::BTreeMap<String, String>,
}

/// By node name. The scopes are a Python list of ever longer paths, and then the name of the operation.
pub(crate) fn paths(file: &[u8]) -> HashMap<String, Arc<str>> {
    let nodes = Model::decode(file).ok().and_then(|model| model.graph).map_or(vec![], |graph| graph.nodes);
    let path = |node: Node| {
        let path = node.metadata.get(SCOPES)?.rsplit("', '").nth(1)?.trim_start_matches("['");
        (!path.is_empty()).then(|| (node.name.clone(), path.into()))
    };
    nodes.into_iter().filter_map(path).collect()
}
