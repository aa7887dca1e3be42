//! `qfuse bench`

use crate::{Source, own_folder, write};
use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};
use qfuse::Options;
use qfuse::bench::{bench_against, chart};
use qfuse_feeds::has_extension;
use qfuse_runner::BenchArgs;
use std::path::PathBuf;

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    common: BenchArgs,
    /// Also draw the times
    #[arg(long, value_name = "FILE.svg")]
    chart: Option<PathBuf>,
    /// Also time this engine, as installed in the Python environment of this command, or else in that of python3
    #[arg(long, value_enum, value_name = "ENGINE")]
    against: Option<Engine>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Engine {
    Onnxruntime,
}

/// pip puts this command beside an environment's interpreter, and it works without the environment being active.
fn python() -> Result<PathBuf> {
    Ok(Some(own_folder()?.join("python3")).filter(|beside| beside.is_file()).unwrap_or("python3".into()))
}

impl Arguments {
    pub fn bench(&self, source: &Source, options: &Options) -> Result<()> {
        let inputs = self.common.inputs.get();
        if let Some(file) = &self.chart {
            ensure!(has_extension(file, "svg"), "the chart is an SVG file, so {} must end in .svg", file.display());
            options.refuse_overwriting(file, &[inputs.paths(), vec![&source.model]].concat())?;
        }
        let python = self.against.map(|Engine::Onnxruntime| python()).transpose()?;
        let results = bench_against(&source.model, &inputs, python.as_deref(), options)?;
        self.common.format.print(&results)?;
        self.chart.iter().try_for_each(|file| write(file, &chart(&source.model.to_string_lossy(), &results)?))
    }
}
