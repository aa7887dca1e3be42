//! `qfuse report`

use crate::{Source, write};
use anyhow::Result;
use clap::{Args, ValueEnum};
use qfuse::{Inputs, Options, report::explain};
use qfuse_runner::{InputArgs, print};
use std::path::PathBuf;

#[derive(Args)]
pub struct Arguments {
    /// [default: the output's extension if that names a format, or else text]
    #[arg(long, value_enum)]
    format: Option<Format>,
    /// Where to write the report [default: standard output]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// The ONNX file that a .qf was compiled from, to draw it and to measure errors against
    #[arg(long, value_name = "FLOAT.onnx")]
    reference: Option<PathBuf>,
    #[command(flatten)]
    inputs: InputArgs,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    Text,
    Json,
    /// One page, with the graph drawn before and after
    Html,
    /// The compiled graph, one node a line
    Graph,
}

impl Arguments {
    pub fn report(&self, source: &Source, options: &Options) -> Result<()> {
        let (inputs, reference) = (self.inputs.is_given().then(|| self.inputs.get()), self.reference.as_deref());
        if let Some(output) = &self.output {
            let sources = inputs.iter().flat_map(Inputs::paths).chain(reference).chain([&*source.model]);
            options.refuse_overwriting(output, &sources.collect::<Vec<_>>())?;
        }
        let by_extension = || Format::from_str(self.output.as_ref()?.extension()?.to_str()?, true).ok();
        let explanation = explain(&source.model, reference, inputs.as_ref(), options)?;
        let text = match self.format.or_else(by_extension).unwrap_or(Format::Text) {
            Format::Text => explanation.report.to_string(),
            Format::Json => serde_json::to_string_pretty(&explanation.report)?,
            Format::Html => explanation.html(&source.model.to_string_lossy())?,
            Format::Graph => explanation.model.graph.to_string().trim_end().into(),
        };
        self.output.as_ref().map_or_else(|| print(&text), |output| write(output, &text))
    }
}
