//! Turns texts into a model's inputs.

use crate::{Sample, answer, convert, examples::table_size};
use anyhow::{Context, Result, anyhow, bail, ensure};
use itertools::Itertools;
use qfuse_ir::{Feed, Graph, Port, Tensor, Text};
use tokenizers::{EncodeOptions, Encoding, Input, TruncationParams};

/// Every text is padded to a fixed length.
const LONGEST_FIXED: usize = 1 << 20;

const BATCH: usize = 32;

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Ids,
    Mask,
    Types,
    Positions,
}

/// A model's tokenizer, bound to its inputs.
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    inputs: Vec<(Port, Role)>,
    /// For a model that takes one length only.
    fixed_length: Option<usize>,
    batch_size: usize,
    pub(crate) text: Text,
    /// The one that answers are read from.
    pub(crate) output: String,
}

pub struct Encoded {
    pub feed: Feed,
    /// The tokens of each text, without padding.
    pub lengths: Vec<usize>,
    pub truncated: Vec<bool>,
}

fn role(port: &Port) -> Result<Role> {
    let role = match port.name.as_str() {
        "input_ids" => Role::Ids,
        "attention_mask" | "input_mask" => Role::Mask,
        "token_type_ids" | "segment_ids" => Role::Types,
        "position_ids" => Role::Positions,
        name => bail!(
            "it cannot fill the model's input '{name}'; it gives input_ids, attention_mask, token_type_ids and position_ids"
        ),
    };
    ensure!(
        port.ty.shape.as_ref().is_none_or(|shape| shape.len() == 2),
        "input '{}' is not [batch, tokens]",
        port.name
    );
    Ok(role)
}

impl Tokenizer {
    /// For a model that may have none.
    pub fn of(graph: &Graph, text: Option<&Text>) -> Result<Self> {
        Self::new(graph, text.context("the model takes no text; compile it with --tokenizer")?)
    }

    pub fn new(graph: &Graph, text: &Text) -> Result<Self> {
        let inner = tokenizers::from_json(&text.tokenizer).map_err(|error| anyhow!(error))?;
        let inputs: Vec<_> =
            graph.inputs().map(|(_, port)| role(port).map(|role| (port.clone(), role))).try_collect()?;
        let (node, ids) =
            graph.inputs().find(|(_, port)| port.name == "input_ids").context("the model has no input_ids")?;
        let (tokens, rows) = (inner.get_vocab_size(false), table_size(graph, graph.results(node)[0]));
        if let Some(rows) = rows.filter(|&rows| rows < tokens) {
            bail!("it has {tokens} tokens, but the model knows {rows}; it belongs to another model");
        }
        let [batch, fixed_length] = [0, 1].map(|axis| ids.ty.shape.as_ref()?[axis].size());
        ensure!(fixed_length <= Some(LONGEST_FIXED), "the model's fixed length is past the limit of {LONGEST_FIXED}");
        ensure!(
            batch.is_none_or(|size| size == 1),
            "the model's batch is fixed; export it with an open batch, or one of 1"
        );
        let pads = text.pad_id.is_some() && inputs.iter().any(|(_, role)| *role == Role::Mask);
        ensure!(
            pads || fixed_length.is_none(),
            "the model takes one length only, which needs a mask and a padding token"
        );
        let max_tokens = fixed_length.map_or(text.max_tokens, |length| length.min(text.max_tokens));
        let tokenizer = Self {
            inner,
            inputs,
            fixed_length,
            batch_size: if pads && batch.is_none() { BATCH } else { 1 },
            output: answer::output(graph, ids, text)?,
            text: Text { max_tokens, tokenizer: Default::default(), ..text.clone() },
        };
        let special = tokenizer.tokens(&Sample { text: String::new(), pair: Some(String::new()) }, usize::MAX);
        ensure!(
            max_tokens > special.map_or(0, |tokens| tokens.len()),
            "a limit of {max_tokens} tokens leaves no room for text"
        );
        Ok(tokenizer)
    }

    /// How many texts to run at once.
    pub fn batch_size(&self) -> usize {
        self.batch_size
    }

    pub fn max_tokens(&self) -> usize {
        self.text.max_tokens
    }

    fn tokens(&self, Sample { text, pair }: &Sample, limit: usize) -> Result<Encoding> {
        let truncation = self.inner.get_truncation().cloned().unwrap_or(TruncationParams::new(limit));
        let options = EncodeOptions::default().without_padding().with_truncation(truncation.with_max_length(limit));
        let input = pair.clone().map_or_else(|| Input::Single(text.clone()), |pair| Input::Pair(text.clone(), pair));
        let encodings = self.inner.encode(tokenizers::Inputs::Single(input), &options).wait();
        encodings.map_err(|error| anyhow!(error))?.pop().context("the tokenizer gave nothing")
    }

    /// Takes at most [`Self::batch_size`] texts.
    pub fn encode(&self, samples: &[Sample]) -> Result<Encoded> {
        ensure!(samples.len() <= self.batch_size, "the model takes {} texts at once", self.batch_size);
        let limit = self.max_tokens();
        let one = |sample: &Sample| {
            // A token more than the limit shows whether anything is lost.
            let tokens = self.tokens(sample, limit.saturating_add(1))?;
            ensure!(!tokens.is_empty(), "the text {:?} has no tokens", sample.text);
            Ok(if tokens.len() > limit { (self.tokens(sample, limit)?, true) } else { (tokens, false) })
        };
        let (rows, truncated): (Vec<Encoding>, _) = samples.iter().map(one).collect::<Result<_>>()?;
        let lengths = rows.iter().map(Encoding::len).collect_vec();
        let length = self.fixed_length.or(lengths.iter().copied().max()).unwrap_or(0);
        let fill = |(port, role): &(Port, Role)| {
            let value = |(row, at): (&Encoding, usize)| match role {
                Role::Ids => row.ids().get(at).copied().or(self.text.pad_id).map_or(0, i64::from),
                Role::Mask => i64::from(at < row.len()),
                Role::Types => row.type_ids().and_then(|types| types.get(at)).map_or(0, |&id| id.into()),
                Role::Positions => at as i64,
            };
            let values =
                Tensor::new(&[rows.len(), length], rows.iter().cartesian_product(0..length).map(value).collect());
            anyhow::Ok((port.name.clone(), convert(values.view(), port.ty.dtype)?))
        };
        Ok(Encoded { feed: self.inputs.iter().map(fill).try_collect()?, lengths, truncated })
    }
}
