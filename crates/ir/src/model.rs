use crate::Graph;
use serde::{Deserialize, Serialize};
use std::{collections::BTreeSet, sync::Arc};

/// The rule that a node records when it was narrowed to the rows that reach an output.
pub const DEAD_ROWS: &str = "dead-rows";

/// A compiled model: what a `.qf` file holds.
#[derive(Clone, Debug)]
pub struct Model {
    pub graph: Graph,
    pub misses: Vec<Miss>,
    /// For a model that qfuse quantized.
    pub accuracy: Option<Accuracy>,
    /// The BLAKE3 hash of the ONNX file and of the external data that it uses.
    pub source_hash: String,
    /// For a model that was compiled with a tokenizer.
    pub text: Option<Text>,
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

/// How a model takes text, and what its answers mean.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Text {
    /// A `tokenizer.json`. A `.qf` holds it as a tensor of bytes.
    #[serde(skip)]
    pub tokenizer: Arc<str>,
    /// Longer texts are cut.
    pub max_tokens: usize,
    /// Without one, texts run one at a time.
    pub pad_id: Option<u32>,
    pub labels: Vec<String>,
    pub scoring: Scoring,
    pub pooling: Option<Pooling>,
}

/// How the logits of labels become scores.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Scoring {
    Softmax,
    /// For labels that do not exclude each other.
    Sigmoid,
    Raw,
}

/// How the vectors of a text's tokens become one, which is then scaled to length 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::EnumString, strum::VariantNames)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Pooling {
    Mean,
    First,
    Last,
}
