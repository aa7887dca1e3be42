use crate::Graph;
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;

/// A compiled model: what a `.qf` file holds.
#[derive(Clone, Debug)]
pub struct Model {
    pub graph: Graph,
    pub misses: Vec<Miss>,
    /// For a model that qfuse quantized.
    pub accuracy: Option<Accuracy>,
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

/// The error that quantization was measured to have.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Accuracy {
    pub min_snr: f64,
    /// Whether it was measured on calibration data, and not on made-up inputs.
    pub real_data: bool,
    /// In decibels, for each float output. Empty if nothing could be measured.
    pub snr: Vec<(String, f64)>,
    /// The layers that went back to a wider type to meet the budget.
    pub widened: Vec<String>,
    /// Hashes of the calibration inputs.
    pub calibration: BTreeSet<u64>,
}
