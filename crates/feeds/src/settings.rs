//! Gathers what a model needs to take text from the files that a model hub keeps beside its `tokenizer.json`.

use crate::{Tokenizer, files::read_to_string};
use anyhow::{Context, Result, anyhow, ensure};
use qfuse_ir::{Graph, Pooling, Scoring, Text};
use serde_json::{Value, json};
use std::path::{Path, PathBuf};
use tokenizers::PaddingDirection;

/// `transformers` writes 1e30 for a tokenizer that has no limit.
const NO_LIMIT: u64 = 1 << 31;
const SETTINGS: [&str; 3] = ["config.json", "tokenizer_config.json", "sentence_bert_config.json"];

#[derive(Clone, Debug, Default)]
pub struct TextOptions {
    /// A `tokenizer.json`, or its folder.
    pub tokenizer: PathBuf,
    /// By default, what the files beside the tokenizer say.
    pub max_tokens: Option<usize>,
    /// For a model that gives a vector for each token.
    pub pooling: Option<Pooling>,
}

/// `null` if there is no such file.
fn beside(tokenizer: &Path, name: &str) -> Result<Value> {
    let path = tokenizer.with_file_name(name);
    let read = || anyhow::Ok(serde_json::from_str(&read_to_string(&path)?)?);
    if path.exists() { read().with_context(|| format!("cannot read {}", path.display())) } else { Ok(Value::Null) }
}

fn labels(config: &Value) -> Result<Vec<String>> {
    let Some(names) = config["id2label"].as_object() else { return Ok(vec![]) };
    let label = |index: usize| {
        let name = names.get(&index.to_string()).with_context(|| format!("id2label in config.json lacks {index}"))?;
        Ok(name.as_str().map_or_else(|| name.to_string(), String::from))
    };
    (0..names.len()).map(label).collect()
}

/// Rewrites the one regular expression that SentencePiece tokenizers have, ` {2,}`, as plain replacements. Each of the
/// first ones halves every run of spaces, down to two or three.
fn without_regex(normalizer: &mut Value) {
    if let Some(parts) = normalizer.get_mut("normalizers").and_then(Value::as_array_mut) {
        parts.iter_mut().for_each(without_regex);
    } else if normalizer["type"] == "Replace" && normalizer["pattern"]["Regex"] == " {2,}" {
        let replace = |from: &str, to: &Value| json!({"type": "Replace", "pattern": {"String": from}, "content": to});
        let mut steps = vec![replace("    ", &json!("  ")); 32];
        steps.extend([replace("   ", &json!("  ")), replace("  ", &normalizer["content"])]);
        *normalizer = json!({"type": "Sequence", "normalizers": steps});
    }
}

impl TextOptions {
    /// Fails unless the tokenizer can feed this graph.
    pub fn read(&self, graph: &Graph) -> Result<Text> {
        let path = &self.file();
        let read = || self.gather(path).and_then(|text| Tokenizer::new(graph, &text).map(|_| text));
        read().with_context(|| format!("cannot use the tokenizer {}", path.display()))
    }

    /// The `tokenizer.json`.
    pub fn file(&self) -> PathBuf {
        if self.tokenizer.is_dir() { self.tokenizer.join("tokenizer.json") } else { self.tokenizer.clone() }
    }

    /// All that may be read.
    pub fn files(&self) -> Vec<PathBuf> {
        SETTINGS.iter().map(|name| self.file().with_file_name(name)).chain([self.file()]).collect()
    }

    fn gather(&self, path: &Path) -> Result<Text> {
        let mut file: Value = serde_json::from_str(&read_to_string(path)?).context("it is not JSON")?;
        ensure!(file["model"].is_object(), "it is not a tokenizer.json, which has a 'model'");
        file.get_mut("normalizer").into_iter().for_each(without_regex);
        // Upgrading it here spares every executable the time and the code.
        let json = tokenizers::canonicalize_str(&file.to_string())?;
        let tokenizer = tokenizers::from_json(&json).map_err(|error| anyhow!(error))?;
        let [config, own, sentence] = SETTINGS.map(|name| beside(path, name));
        let (config, own, sentence) = (config?, own?, sentence?);
        // In the order in which sentence-transformers and transformers heed them.
        let limits = [
            sentence["max_seq_length"].as_u64(),
            own["model_max_length"].as_u64().filter(|&limit| limit < NO_LIMIT),
            tokenizer.get_truncation().map(|truncation| truncation.max_length as u64),
            config["max_position_embeddings"].as_u64().or(config["n_positions"].as_u64()),
        ];
        let max_tokens = self.max_tokens.or(limits.into_iter().flatten().next().map(|limit| limit as usize));
        let padding = tokenizer.get_padding();
        let pad_token = own["pad_token"].as_str().or(own["pad_token"]["content"].as_str());
        let pad_id = (padding.map(|padding| padding.pad_id))
            .or(pad_token.and_then(|token| tokenizer.token_to_id(token)))
            .or(config["pad_token_id"].as_u64().and_then(|id| id.try_into().ok()));
        // Padding on the left moves the positions, so that an answer would depend on the rest of its batch.
        let pads_left = own["padding_side"] == "left" || padding.is_some_and(|p| p.direction == PaddingDirection::Left);
        Ok(Text {
            max_tokens: max_tokens
                .context("neither it nor a config.json beside it limits a text's length; give --max-tokens")?,
            pad_id: pad_id.filter(|_| !pads_left),
            labels: labels(&config)?,
            scoring: match config["problem_type"].as_str() {
                Some("multi_label_classification") => Scoring::Sigmoid,
                Some("regression") => Scoring::Raw,
                _ => Scoring::Softmax,
            },
            pooling: self.pooling,
            tokenizer: json.into(),
        })
    }
}
