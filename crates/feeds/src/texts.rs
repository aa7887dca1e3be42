//! Texts as files hold them: one a line, plain or as JSON.

use crate::files::{has_extension, read_to_string};
use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::Value;
use std::path::Path;

/// One text can be paired with many, and is then read again for each.
const MOST_PAIRED_BYTES: usize = 1 << 28;

/// One input of a text model.
#[derive(Clone, Debug, Default)]
pub struct Sample {
    pub text: String,
    /// The second text, for a model that compares two.
    pub pair: Option<String>,
}

impl From<&str> for Sample {
    fn from(text: &str) -> Self {
        Self { text: text.into(), pair: None }
    }
}

impl Sample {
    /// Pairs one text with each of the others, or each with its own.
    pub fn zip(texts: Vec<String>, pairs: Option<Vec<String>>) -> Result<Vec<Self>> {
        let Some(pairs) = pairs else { return Ok(texts.into_iter().map(|text| Self { text, pair: None }).collect()) };
        let counts = (texts.len(), pairs.len());
        ensure!(
            counts.0 == 1 || counts.0 == counts.1,
            "there are {} texts, but {} to pair them with",
            counts.0,
            counts.1
        );
        let bytes = texts.iter().cycle().take(pairs.len()).map(String::len).sum::<usize>();
        ensure!(bytes <= MOST_PAIRED_BYTES, "once paired, the texts pass the limit of {MOST_PAIRED_BYTES} bytes");
        Ok(texts.into_iter().cycle().zip(pairs).map(|(text, pair)| Self { text, pair: Some(pair) }).collect())
    }

    fn from_json(line: &str) -> Result<Self> {
        let value: Value =
            serde_json::from_str(line).map_err(|error| anyhow!("it is not JSON: {}", in_one_line(&error)))?;
        let (text, pair) = match &value {
            Value::String(_) => (&value, &Value::Null),
            Value::Array(both) if both.len() == 2 => (&both[0], &both[1]),
            Value::Object(fields) => (
                fields.get("text").context("it has no field 'text'")?,
                fields.get("pair").or(fields.get("text_pair")).unwrap_or(&Value::Null),
            ),
            _ => bail!("it must be a string, a pair of strings, or an object with 'text'"),
        };
        let string = |value: &Value| {
            value.as_str().map(String::from).with_context(|| format!("{:.40} is not a string", value.to_string()))
        };
        Ok(Self { text: string(text)?, pair: (!pair.is_null()).then(|| string(pair)).transpose()? })
    }
}

/// The message of a parser that was given one line, and so takes it for the first.
pub fn in_one_line(error: &serde_json::Error) -> String {
    error.to_string().replace(" at line 1 column ", " at column ")
}

pub fn is_text_file(path: &Path) -> bool {
    has_extension(path, "txt") || has_extension(path, "jsonl")
}

/// The texts of a `.txt` or `.jsonl` file, each with the number of its line. Blank lines are passed over.
pub fn read(path: &Path) -> Result<Vec<(usize, Sample)>> {
    let read_all = || {
        let (text, is_json) = (read_to_string(path)?, has_extension(path, "jsonl"));
        let lines =
            (1..).zip(text.lines().flat_map(|line| line.split('\r'))).filter(|(_, line)| !line.trim().is_empty());
        let sample = |(number, line): (usize, &str)| {
            let sample = if is_json { Sample::from_json(line) } else { Ok(line.into()) };
            Ok((number, sample.with_context(|| format!("line {number}"))?))
        };
        let samples = lines.map(sample).collect::<Result<Vec<_>>>()?;
        ensure!(!samples.is_empty(), "it holds no text");
        Ok(samples)
    };
    read_all().with_context(|| format!("cannot read {}", path.display()))
}
