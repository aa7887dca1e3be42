use crate::Graph;
use serde::{Deserialize, Serialize};

/// A compiled model: what a `.qf` file holds.
#[derive(Clone, Debug)]
pub struct Model {
    pub graph: Graph,
    pub misses: Vec<Miss>,
    /// The BLAKE3 hash of the ONNX file and of the external data that it uses.
    pub source_hash: String,
}

/// A fusion that did not happen.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Miss {
    pub rule: String,
    /// The ONNX nodes that would have been fused.
    pub nodes: Vec<String>,
    pub reason: String,
}
