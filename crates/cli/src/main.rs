use anyhow::{Context, Result, ensure};

use clap::{Args, Parser, ValueEnum};
use qfuse::bench::{Inputs, bench};
use qfuse::verify::{Limits, verify};
use qfuse::{Attention, Options, Padding, Quantize, qf, refuse_overwriting, report::Report};
use qfuse_runner::{MachineArgs, RunArgs, one_of};
use std::io::{ErrorKind, Write};
use std::{fmt::Display, path::PathBuf, process::ExitCode};

/// Compiles ONNX models into fused, quantized programs.
#[derive(Parser)]
#[command(name = "qfuse", version, about = None)]
enum Command {
    /// Write a compiled model
    Compile {
        #[command(flatten)]
        source: Source,
        #[arg(short, long, value_name = "OUT.qf")]
        output: PathBuf,
        /// Write a program that runs the model by itself
        #[arg(long)]
        executable: bool,
    },
    /// Run a model on arrays from a file
    Run {
        #[command(flatten)]
        source: Source,
        #[command(flatten)]
        files: RunArgs,
    },
    /// List the kernels, the rules that made them, and what did not fuse
    Report {
        #[command(flatten)]
        source: Source,
        #[arg(long, value_enum, default_value = "text")]
        format: ReportFormat,
    },
    /// Compare a compiled model with the float one on real inputs
    Verify {
        #[command(flatten)]
        source: Source,
        /// The float model, which a .qf needs
        #[arg(long, value_name = "FLOAT.onnx")]
        reference: Option<PathBuf>,
        #[arg(short, long, value_name = "IN.npz|DIR")]
        input: PathBuf,
        /// Fail if any row's cosine with the reference is lower
        #[arg(long, value_name = "COSINE")]
        min_cosine: Option<f64>,
        /// Fail if a smaller share of rows, from 0 to 1, keeps its top answer
        #[arg(long, value_name = "SHARE")]
        min_agreement: Option<f64>,
        #[arg(long, value_enum, default_value = "text")]
        format: Format,
    },
    /// Time a model unfused and fused
    Bench {
        #[command(flatten)]
        source: Source,
        /// Inputs, or a folder of them [default: made up]
        #[arg(short, long, value_name = "IN.npz|DIR")]
        input: Option<PathBuf>,
        /// The size of a named axis in made-up inputs [default: 1 for a first axis, 128 for others]
        #[arg(long, value_name = "NAME=SIZE", value_parser = named_size, conflicts_with = "input")]
        dim: Vec<(String, usize)>,
        #[arg(long, value_enum, default_value = "text")]
        format: Format,
    },
}

#[derive(Args)]
#[command(next_display_order = 100)]
struct Source {
    /// An .onnx file or a compiled .qf
    model: PathBuf,
    /// Quantize weights, tables, activations and attention
    #[arg(long, value_parser = one_of::<Quantize>())]
    quantize: Option<Quantize>,
    /// A folder with one .npz of real inputs a batch, which makes quantization more accurate
    #[arg(long, value_name = "DIR")]
    calibration: Option<PathBuf>,
    /// The least signal-to-noise ratio of any output; `verify` fails below it [default: 22 for int8, 14 for int4, 17 for fp8]
    #[arg(long, value_name = "DB", allow_negative_numbers = true)]
    min_snr: Option<f64>,
    /// Keep nodes whose name or module path contains this glob pattern in float; may be repeated
    #[arg(long, value_name = "PATTERN", requires = "quantize")]
    keep_float: Vec<String>,
    /// The numbers that every attention multiplies [default: float, or what --quantize can afford]
    #[arg(long, value_parser = one_of::<Attention>())]
    attention: Option<Attention>,
    /// Scales for `--attention fp8`, in place of measuring them on --calibration
    #[arg(long, value_name = "FILE.json")]
    attention_scales: Option<PathBuf>,
    /// Run one kernel for each plain operator
    #[arg(long)]
    no_fuse: bool,
    /// Leave out a fusion rule; may be repeated
    #[arg(long, value_name = "NAME")]
    disable_rule: Vec<String>,
    /// Leave out padding tokens even where their rows are an output, and give zeros there
    #[arg(long)]
    skip_padding: bool,
    /// Compute padding tokens even where they cannot reach an output
    #[arg(long, conflicts_with = "skip_padding")]
    keep_padding: bool,
    #[command(flatten)]
    machine: MachineArgs,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    Text,
    Json,
}

#[derive(Clone, Copy, ValueEnum)]
enum ReportFormat {
    Text,
    Json,
    /// The compiled graph, one node a line
    Graph,
}

fn named_size(text: &str) -> Result<(String, usize)> {
    let (name, size) = text.rsplit_once('=').context("expected NAME=SIZE")?;
    Ok((name.into(), size.parse()?))
}

impl Source {
    fn options(&self) -> Result<Options> {
        Ok(Options {
            quantize: self.quantize,
            calibration: self.calibration.clone().map(Into::into),
            min_snr: self.min_snr,
            keep_float: self.keep_float.clone(),
            attention: self.attention,
            attention_scales: self.attention_scales.clone(),
            no_fuse: self.no_fuse,
            disabled_rules: self.disable_rule.clone(),
            padding: self.skip_padding.then_some(Padding::Skip).or(self.keep_padding.then_some(Padding::Keep)),
            target: self.machine.target,
            f16: self.machine.f16,
            cpu: self.machine.cpu()?,
        })
    }
}

impl Format {
    fn print(self, results: &(impl Display + serde::Serialize)) -> Result<()> {
        match self {
            Self::Text => print(results),
            Self::Json => print(serde_json::to_string_pretty(results)?),
        }
    }
}

/// A reader that stops early, as `head` does, is no error.
fn print(text: impl Display) -> Result<()> {
    match writeln!(std::io::stdout(), "{text}") {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        outcome => outcome.context("cannot write to standard output"),
    }
}

fn runner(model: &qfuse::Model) -> Result<PathBuf> {
    let name = if qfuse::Tract::is_needed_by(&model.graph) { "qfuse-runner-tract" } else { "qfuse-runner" };
    let path = std::env::current_exe()?.with_file_name(format!("{name}{}", std::env::consts::EXE_SUFFIX));
    ensure!(path.is_file(), "{} is missing; `cargo build --release` and `cargo install` put it there", path.display());
    Ok(path)
}

fn execute(command: Command) -> Result<()> {
    match command {
        Command::Compile { source, output, executable } => {
            refuse_overwriting(&output, &[&source.model])?;
            let model = qfuse::load(&source.model, &source.options()?)?;
            let runner = executable.then(|| runner(&model)).transpose()?;
            runner.map_or_else(|| qf::save(&model, &output), |runner| qf::save_executable(&model, &runner, &output))?;
            let is_for_gpu = source.machine.target != qfuse::Target::Cpu;
            let hint =
                if is_for_gpu { "\nThe file is the same for every target: pass --target when you run it." } else { "" };
            print(format_args!("{}: {}{hint}", output.display(), Report::new(&model).summary()))
        }
        Command::Run { source, files } => files.run(&source.model, || qfuse::open(&source.model, &source.options()?)),
        Command::Report { source, format } => {
            let options = source.options()?;
            let model = qfuse::load(&source.model, &options)?;
            match format {
                ReportFormat::Text => Format::Text.print(&Report::for_target(&model, &options)),
                ReportFormat::Json => Format::Json.print(&Report::for_target(&model, &options)),
                ReportFormat::Graph => print(model.graph.to_string().trim_end()),
            }
        }
        Command::Verify { source, reference, input, min_cosine, min_agreement, format } => {
            let options =
                Options { min_snr: source.min_snr.filter(|_| source.quantize.is_some()), ..source.options()? };
            let results = verify(&source.model, reference.as_deref(), &input, &options)?;
            format.print(&results)?;
            results.check(Limits { snr_db: source.min_snr, cosine: min_cosine, agreement: min_agreement })
        }
        Command::Bench { source, input, dim, format } => {
            let results =
                bench(&source.model, &input.map_or(Inputs::Generated(dim), Inputs::Path), &source.options()?)?;
            format.print(&results)
        }
    }
}

fn main() -> ExitCode {
    qfuse_runner::exit(execute(Command::parse()))
}
