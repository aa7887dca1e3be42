//! What a model's output says about a text.

use crate::{Sample, Tokenizer};
use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use qfuse_ir::{Graph, Pooling, Port, Scoring, Text};
use qfuse_runtime::Session;
use serde::{Serialize, Serializer};
use std::fmt;

/// The outputs that exporters give a model's result, in order of preference. Without any, it is the first.
const RESULTS: [&str; 2] = ["sentence_embedding", "logits"];
const LABELS_SHOWN: usize = 5;

#[derive(Clone, Debug, Serialize)]
pub struct Answer {
    #[serde(flatten)]
    pub meaning: Meaning,
    /// Whether the text was cut to the model's limit.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub truncated: bool,
}

#[derive(Clone, Debug, Serialize)]
#[serde(untagged)]
pub enum Meaning {
    Label {
        label: String,
        score: f32,
        /// Of every label, the highest first.
        #[serde(serialize_with = "as_map")]
        scores: Vec<(String, f32)>,
    },
    /// The one number that a reranker gives, as it gives it.
    Score {
        score: f32,
    },
    Vector {
        vector: Vec<f32>,
    },
    Tokens {
        tokens: Vec<Meaning>,
    },
}

impl Meaning {
    /// How many it holds.
    pub fn numbers(&self) -> usize {
        match self {
            Self::Label { scores, .. } => scores.len(),
            Self::Score { .. } => 1,
            Self::Vector { vector } => vector.len(),
            Self::Tokens { tokens } => tokens.iter().map(Self::numbers).sum(),
        }
    }
}

fn as_map<S: Serializer>(scores: &[(String, f32)], out: S) -> Result<S::Ok, S::Error> {
    out.collect_map(scores.iter().map(|(label, score)| (label, score)))
}

/// The name of the output to answer from.
pub(crate) fn output(graph: &Graph, ids: &Port, text: &Text) -> Result<String> {
    let named = RESULTS.iter().find_map(|wanted| graph.outputs.iter().find(|(name, _)| name == wanted));
    let (name, value) = named.or(graph.outputs.first()).context("the model has no output")?;
    if let (Some(shape), Some(tokens)) = (&graph[*value].shape, &ids.ty.shape) {
        let is_one_a_token = shape.len() == 2 && shape[1].size().is_none() && shape[1].same(&tokens[1]);
        ensure!(
            !is_one_a_token && (1..=3).contains(&shape.len()),
            "output '{name}' is neither labels, a score nor vectors"
        );
        ensure!(
            text.pooling.is_none() || shape.len() == 3,
            "output '{name}' is not one for each token, so there is nothing to pool"
        );
    }
    Ok(name.clone())
}

fn scored(logits: &[f32], scoring: Scoring) -> Vec<f32> {
    let highest = logits.iter().copied().fold(f32::MIN, f32::max);
    let total: f32 = logits.iter().map(|logit| (logit - highest).exp()).sum();
    let score = |&logit: &f32| match scoring {
        Scoring::Softmax => (logit - highest).exp() / total,
        Scoring::Sigmoid => 1.0 / (1.0 + (-logit).exp()),
        Scoring::Raw => logit,
    };
    logits.iter().map(score).collect()
}

fn meaning(row: &[f32], text: &Text) -> Meaning {
    match row {
        &[score] => Meaning::Score { score },
        // A bare encoder's config.json often names two labels that it does not have.
        _ if row.len() != text.labels.len() => Meaning::Vector { vector: row.to_vec() },
        _ => {
            let scores = text.labels.iter().cloned().zip(scored(row, text.scoring));
            let scores = scores.sorted_by(|a, b| b.1.total_cmp(&a.1)).collect_vec();
            Meaning::Label { label: scores[0].0.clone(), score: scores[0].1, scores }
        }
    }
}

fn pooled(tokens: &[&[f32]], pooling: Pooling) -> Vec<f32> {
    let chosen = match pooling {
        Pooling::Mean => tokens,
        Pooling::First => &tokens[..1],
        Pooling::Last => &tokens[tokens.len() - 1..],
    };
    let sum = (0..tokens[0].len()).map(|at| chosen.iter().map(|token| token[at]).sum::<f32>()).collect_vec();
    let length = sum.iter().map(|value| value * value).sum::<f32>().sqrt().max(f32::MIN_POSITIVE);
    sum.into_iter().map(|value| value / length).collect()
}

impl Tokenizer {
    /// Runs any number of texts, a batch at a time, on a session of this tokenizer's model.
    pub fn answer(&self, session: &Session, samples: &[Sample]) -> Result<Vec<Answer>> {
        samples.chunks(self.batch_size()).map(|batch| self.answer_batch(session, batch)).flatten_ok().collect()
    }

    fn answer_batch(&self, session: &Session, samples: &[Sample]) -> Result<Vec<Answer>> {
        let encoded = self.encode(samples)?;
        let inputs = encoded.feed.iter().map(|(name, tensor)| (name.as_str(), tensor.view())).collect_vec();
        let output = session.run_views(&inputs, Some(&[&self.output]))?.remove(0);
        let (values, padded) = (output.view().converted::<f32>(), inputs[0].1.shape);
        let token_width = match *output.shape() {
            [rows] | [rows, _] if rows == padded[0] && !values.is_empty() => None,
            [rows, tokens, width] if [rows, tokens] == padded && width > 0 => Some(width),
            _ => bail!("output '{}' is {output:?}, which has no row for each of {} texts", self.output, samples.len()),
        };
        let rows = values.chunks(values.len() / samples.len()).zip(encoded.lengths).zip(encoded.truncated);
        let answer = |((row, length), truncated): ((&[f32], usize), bool)| {
            let tokens = token_width.map(|width| row.chunks(width).take(length).collect_vec());
            let meaning = match (tokens, self.text.pooling) {
                (None, _) => meaning(row, &self.text),
                (Some(tokens), Some(pooling)) => Meaning::Vector { vector: pooled(&tokens, pooling) },
                (Some(tokens), None) => {
                    Meaning::Tokens { tokens: tokens.iter().map(|row| meaning(row, &self.text)).collect() }
                }
            };
            Answer { meaning, truncated }
        };
        Ok(rows.map(answer).collect())
    }
}

/// One line, with tabs between labels and scores, and between tokens.
impl fmt::Display for Meaning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shown = |label: &str| label.replace(char::is_control, "\u{fffd}");
        match self {
            Self::Label { scores, .. } => {
                let best =
                    scores.iter().take(LABELS_SHOWN).map(|(label, score)| format!("{}\t{score:.4}", shown(label)));
                write!(f, "{}", best.format("\t"))
            }
            Self::Score { score } => write!(f, "{score}"),
            Self::Vector { vector } => write!(f, "{}", vector.iter().format(" ")),
            Self::Tokens { tokens } => {
                let brief =
                    |token: &Self| if let Self::Label { label, .. } = token { shown(label) } else { token.to_string() };
                write!(f, "{}", tokens.iter().map(brief).format("\t"))
            }
        }
    }
}
