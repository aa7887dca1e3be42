//! `serve`: answers one JSON request a line, until its input ends.

use crate::output::{log, send};
use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::Args;
use itertools::Itertools;
use qfuse_feeds::{Answer, Sample, Tokenizer, json, texts::in_one_line};
use qfuse_ir::{Dim, Model, Port};
use qfuse_measure::Machine;
use qfuse_runtime::Session;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json, value::RawValue};
use std::collections::BTreeMap;
use std::io::{BufRead, Read};

/// All their answers are held until the last is there.
const MOST_TEXTS: usize = 1 << 16;
const MOST_NUMBERS: usize = 1 << 27;

#[derive(Args)]
pub struct ServeArgs {
    /// Refuse a request that is longer
    #[arg(long, value_name = "BYTES", default_value_t = 16 << 20)]
    max_request: u64,
}

/// The fields of a request. Each is parsed by itself, so that the `id` of a bad request is still echoed, to the letter.
type Fields<'a> = BTreeMap<String, &'a RawValue>;

#[derive(Serialize)]
struct Reply<'a> {
    id: Option<&'a RawValue>,
    #[serde(flatten)]
    body: Body<'a>,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum Body<'a> {
    Outputs(json::Arrays<'a>),
    Results(Vec<Answer>),
    Error(String),
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Strings {
    One(String),
    Many(Vec<String>),
}

fn strings(fields: &Fields, name: &str) -> Result<Option<Vec<String>>> {
    let Some(raw) = fields.get(name) else { return Ok(None) };
    match serde_json::from_str(raw.get()) {
        Ok(Some(Strings::One(one))) => Ok(Some(vec![one])),
        Ok(Some(Strings::Many(many))) => Ok(Some(many)),
        Ok(None) => Ok(None),
        Err(error) if error.is_data() => bail!("'{name}' must be a string or a list of strings"),
        Err(error) => bail!("'{name}': {}", in_one_line(&error)),
    }
}

fn describe(port: &Port) -> Value {
    let size = |size: &Dim| size.size().map_or_else(|| json!(size.is_known().then(|| size.to_string())), Value::from);
    let shape = port.ty.shape.as_ref().map(|shape| shape.iter().map(size).collect_vec());
    json!({"name": port.name, "type": port.ty.dtype.onnx_name(), "shape": shape})
}

fn refusal(id: Option<&RawValue>, line: usize, error: &anyhow::Error) -> Result<String> {
    Ok(serde_json::to_string(&Reply { id, body: Body::Error(format!("line {line}: {error:#}")) })?)
}

/// A model that answers requests.
pub struct Server {
    session: Session,
    tokenizer: Result<Tokenizer>,
}

impl Server {
    pub fn new(model: &Model, machine: Machine) -> Result<Self> {
        let (session, tokenizer) = crate::run::open(model, machine)?;
        Ok(Self { session, tokenizer: if model.text.is_some() { Ok(tokenizer?) } else { tokenizer } })
    }

    /// One line of JSON, for a bad request too.
    pub fn reply(&self, request: &[u8], line: usize) -> Result<String> {
        match serde_json::from_slice::<Fields>(request) {
            Ok(mut fields) => {
                let id = fields.remove("id");
                self.answer(id, &fields).or_else(|error| refusal(id, line, &error))
            }
            Err(error) => refusal(None, line, &anyhow!("it is not a JSON object: {:.200}", in_one_line(&error))),
        }
    }

    fn answer(&self, id: Option<&RawValue>, fields: &Fields) -> Result<String> {
        let known = if fields.contains_key("inputs") { ["inputs", "outputs"] } else { ["text", "pair"] };
        let usage = "a request has 'text' and perhaps 'pair', or 'inputs' and perhaps 'outputs'";
        if let Some(name) = fields.keys().find(|name| !known.contains(&name.as_str())) {
            bail!("the field '{name:.40}' is unexpected; {usage}");
        }
        let outputs;
        let body = if let Some(inputs) = fields.get("inputs") {
            outputs = self.run(inputs, strings(fields, "outputs")?)?;
            Body::Outputs(json::Arrays(&outputs))
        } else {
            let samples = Sample::zip(strings(fields, "text")?.context(usage)?, strings(fields, "pair")?)?;
            ensure!(samples.len() <= MOST_TEXTS, "it has {} texts, and the limit is {MOST_TEXTS}", samples.len());
            let tokenizer = self.tokenizer.as_ref().map_err(|error| anyhow!("{error:#}"))?;
            let (mut answers, mut numbers) = (vec![], 0);
            for batch in samples.chunks(tokenizer.batch_size()) {
                for answer in tokenizer.answer(&self.session, batch)? {
                    numbers += answer.meaning.numbers();
                    answers.push(answer);
                }
                ensure!(numbers <= MOST_NUMBERS, "its answers pass the limit of {MOST_NUMBERS} numbers");
            }
            Body::Results(answers)
        };
        Ok(serde_json::to_string(&Reply { id, body })?)
    }

    fn run(&self, inputs: &RawValue, wanted: Option<Vec<String>>) -> Result<qfuse_ir::Feed> {
        let feed = json::feed(inputs.get(), self.session.inputs())?;
        let Some(wanted) = wanted else { return self.session.run(&feed) };
        ensure!(!wanted.is_empty(), "'outputs' names none");
        // The session keeps a plan for each list, so a set of outputs must have only one spelling.
        let names = wanted.iter().map(String::as_str).sorted().dedup().collect_vec();
        let views = feed.iter().map(|(name, tensor)| (name.as_str(), tensor.view())).collect_vec();
        Ok(names.iter().map(|&name| name.into()).zip(self.session.run_views(&views, Some(&names))?).collect())
    }
}

impl ServeArgs {
    pub fn serve(&self, model: Model, machine: Machine) -> Result<()> {
        let server = Server::new(&model, machine)?;
        drop(model);
        let Server { session, tokenizer } = &server;
        let [inputs, outputs] =
            [session.inputs(), session.outputs()].map(|ports| ports.iter().map(describe).collect_vec());
        let max_tokens = tokenizer.as_ref().ok().map(Tokenizer::max_tokens);
        let limit = self.max_request;
        let mut is_heard = send(
            json!({"ready": true, "inputs": inputs, "outputs": outputs, "max_tokens": max_tokens, "max_request": limit}),
        )?;
        let (mut input, mut line) = (std::io::stdin().lock(), 0);
        while is_heard {
            let mut request = vec![];
            let read = input.by_ref().take(limit.saturating_add(1)).read_until(b'\n', &mut request);
            if read.context("cannot read standard input")? == 0 {
                break;
            }
            line += 1;
            // Windows tools start their output with a byte order mark.
            let text = request.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&request).trim_ascii();
            if request.len() as u64 > limit && !request.ends_with(b"\n") {
                input.skip_until(b'\n').context("cannot read standard input")?;
                is_heard = send(refusal(None, line, &anyhow!("it is longer than --max-request, {limit} bytes"))?)?;
            } else if !text.is_empty() {
                is_heard = send(server.reply(text, line)?)?;
            }
        }
        log(format_args!("stopping after {line} lines"));
        Ok(())
    }
}
