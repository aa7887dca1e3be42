//! `run`: one batch of arrays, or any number of texts.

use crate::output::{Format, log, print, send};
use anyhow::{Context, Result, bail, ensure};
use clap::{ArgGroup, Args};
use itertools::Itertools;
use qfuse_feeds::{Answer, Inputs, Meaning, Sample, Tokenizer, has_extension, json, texts};
use qfuse_ir::{Model, Tensor, npz, refuse_overwriting, write_atomically};
use qfuse_measure::Machine;
use qfuse_runtime::Session;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

#[derive(Args)]
#[command(group = ArgGroup::new("what").required(true).args(["input", "text"]))]
pub struct RunArgs {
    /// Arrays named as the model's inputs, in an .npz or .json file or as NAME=FILE.npy or .pb, which may be repeated.
    /// With a tokenizer, also a .txt or .jsonl file with one text a line
    #[arg(short, long, value_name = "FILE")]
    input: Vec<PathBuf>,
    /// A text, for a model with a tokenizer; may be repeated
    #[arg(long, allow_hyphen_values = true)]
    text: Vec<String>,
    /// A second text, for a model that compares two. Give one for each --text, or any number for a single one
    #[arg(long, value_name = "TEXT", requires = "text", conflicts_with = "input", allow_hyphen_values = true)]
    pair: Vec<String>,
    /// Where to write the outputs: an .npz, or .json for arrays and any other file for answers [default: standard output]
    #[arg(short, long, value_name = "OUT.npz")]
    pub output: Option<PathBuf>,
    /// How to write the answer to each text. Arrays are always printed as JSON
    #[arg(long, value_enum, default_value = "text")]
    format: Format,
}

/// The session and the tokenizer, made at the same time since a first answer waits for both.
pub(crate) fn open(model: &Model, machine: Machine) -> Result<(Session, Result<Tokenizer>)> {
    std::thread::scope(|scope| {
        let tokenizer = scope.spawn(|| Tokenizer::of(&model.graph, model.text.as_ref()));
        let session = machine.open(&model.graph)?;
        Ok((session, tokenizer.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))))
    })
}

/// Scores or vectors, with a row for each text.
fn table(answers: Vec<Answer>) -> Result<(String, Tensor)> {
    let (mut name, mut shape, mut values) = ("score", vec![answers.len()], vec![]);
    for answer in answers {
        match answer.meaning {
            Meaning::Score { score } => values.push(score),
            Meaning::Vector { vector } => {
                (name, shape) = ("vector", vec![shape[0], vector.len()]);
                values.extend(vector);
            }
            _ => bail!("only scores and one vector a text go into an .npz; name another kind of file"),
        }
    }
    Ok((name.into(), Tensor::vector(values).reshaped(&shape)?))
}

impl RunArgs {
    /// `load` gives the model at `path`. It is called once the arguments have been checked, which fails faster.
    pub fn run(&self, path: &Path, machine: Machine, load: impl FnOnce() -> Result<Model>) -> Result<()> {
        let inputs = Inputs::from(self.input.clone());
        if let Some(output) = &self.output {
            refuse_overwriting(output, &[inputs.paths(), vec![path]].concat())?;
        }
        let samples = match &self.input[..] {
            [] => Sample::zip(self.text.clone(), (!self.pair.is_empty()).then(|| self.pair.clone()))?,
            [file] if texts::is_text_file(file) => texts::read(file)?.into_iter().map(|(_, sample)| sample).collect(),
            _ => return self.run_arrays(&inputs, &load()?, machine),
        };
        let (session, tokenizer) = open(&load()?, machine)?;
        self.run_texts(&samples, &session, &tokenizer?)
    }

    fn run_arrays(&self, inputs: &Inputs, model: &Model, machine: Machine) -> Result<()> {
        let mut batches = inputs.batches(&model.graph, None)?;
        ensure!(batches.len() == 1, "the folder holds {} batches, and `run` takes one", batches.len());
        let (name, feed) = batches.next().context("there are no inputs")??;
        let outputs = machine.open(&model.graph)?.run(&feed).with_context(|| format!("cannot run on {name}"))?;
        let text = || serde_json::to_string(&json::Arrays(&outputs));
        match &self.output {
            None => print(text()?),
            Some(path) if has_extension(path, "json") => {
                write_atomically(path, false, |file| Ok(writeln!(file, "{}", text()?)?))
            }
            Some(path) => npz::write(path, &outputs),
        }
    }

    fn run_texts(&self, samples: &[Sample], session: &Session, tokenizer: &Tokenizer) -> Result<()> {
        let mut truncated = 0;
        let batches = samples.chunks(tokenizer.batch_size()).map(|batch| tokenizer.answer(session, batch));
        let mut answers = batches.flatten_ok().inspect(|answer| {
            truncated += usize::from(answer.as_ref().is_ok_and(|answer| answer.truncated));
        });
        let is_json = self.format == Format::Json
            || self.output.as_ref().is_some_and(|path| has_extension(path, "jsonl") || has_extension(path, "json"));
        let line = |answer: Result<Answer>| {
            anyhow::Ok(if is_json { serde_json::to_string(&answer?)? } else { answer?.meaning.to_string() })
        };
        match &self.output {
            Some(path) if has_extension(path, "npz") => npz::write(path, &[table(answers.try_collect()?)?])?,
            Some(path) => write_atomically(path, false, |file| {
                let mut out = BufWriter::new(file);
                answers.try_for_each(|answer| anyhow::Ok(writeln!(out, "{}", line(answer)?)?))?;
                Ok(out.flush()?)
            })?,
            None => {
                while let Some(answer) = answers.next()
                    && send(line(answer)?)?
                {}
            }
        }
        if truncated > 0 {
            log(format_args!(
                "warning: {truncated} of {} texts were cut to {} tokens",
                samples.len(),
                tokenizer.max_tokens()
            ));
        }
        Ok(())
    }
}
