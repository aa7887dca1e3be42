mod bench;
mod options;
mod report;

use anyhow::{Context, Result};
use clap::Parser;
use options::{OptionArgs, Source};
use qfuse::verify::{Limits, verify};
use qfuse::{Options, diff::diff, qf, report::Report};
use qfuse_runner::{Format, InputArgs, RunArgs, ServeArgs, print};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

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
    /// Run a model on arrays or texts
    Run {
        #[command(flatten)]
        source: Source,
        #[command(flatten)]
        arguments: RunArgs,
    },
    /// Answer one JSON request a line on standard input
    Serve {
        #[command(flatten)]
        source: Source,
        #[command(flatten)]
        arguments: ServeArgs,
    },
    /// Show the kernels, what they replace and save, and what did not fuse. With inputs, also time and error
    Report {
        #[command(flatten)]
        source: Source,
        #[command(flatten)]
        arguments: report::Arguments,
    },
    /// Compare a compiled model with the float one on real inputs
    Verify {
        #[command(flatten)]
        source: Source,
        /// The float model, which a .qf needs
        #[arg(long, value_name = "FLOAT.onnx")]
        reference: Option<PathBuf>,
        /// Inputs as `run` takes them, or a folder of .npz files
        #[arg(short, long, value_name = "FILE|DIR", required = true)]
        input: Vec<PathBuf>,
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
        #[command(flatten)]
        arguments: bench::Arguments,
    },
    /// Compare two exports of one model: their interfaces, kernels, times and missed fusions
    Diff {
        old: PathBuf,
        new: PathBuf,
        #[command(flatten)]
        inputs: InputArgs,
        #[arg(long, value_enum, default_value = "text")]
        format: Format,
        #[command(flatten)]
        options: OptionArgs,
    },
}

/// Where the runners are, and in a virtual environment Python.
fn own_folder() -> Result<PathBuf> {
    Ok(std::env::current_exe().context("cannot find this program's own file")?.with_file_name(""))
}

fn write(path: &Path, text: &str) -> Result<()> {
    qfuse::write_atomically(path, false, |file| Ok(writeln!(file, "{text}")?))
}

fn compile(source: &Source, options: &Options, output: &Path, executable: bool) -> Result<()> {
    options.refuse_overwriting(output, &[&source.model])?;
    let model = qfuse::load(&source.model, options)?;
    if executable {
        qfuse::save_executable(&model, own_folder()?, output)?;
    } else {
        qf::save(&model, output)?;
    }
    print(format_args!("{}: {}", output.display(), Report::new(&model).summary()))?;
    if let Some(text) = &model.text {
        print(format_args!("It takes text, and cuts it to {} tokens.", text.max_tokens))?;
    }
    if options.target != qfuse::Target::Cpu {
        print("The file is the same for every target: pass --target when you run it.")?;
    }
    Ok(())
}

fn execute(command: Command) -> Result<()> {
    let (Command::Compile { source: Source { options, .. }, .. }
    | Command::Run { source: Source { options, .. }, .. }
    | Command::Serve { source: Source { options, .. }, .. }
    | Command::Report { source: Source { options, .. }, .. }
    | Command::Verify { source: Source { options, .. }, .. }
    | Command::Bench { source: Source { options, .. }, .. }
    | Command::Diff { options, .. }) = &command;
    let options = &options.get()?;
    let load = |source: &Source| qfuse::load(&source.model, options);
    match &command {
        Command::Compile { source, output, executable } => compile(source, options, output, *executable),
        Command::Run { source, arguments } => {
            arguments.output.iter().try_for_each(|output| options.refuse_overwriting(output, &[&source.model]))?;
            arguments.run(&source.model, options.into(), || load(source))
        }
        Command::Serve { source, arguments } => arguments.serve(load(source)?, options.into()),
        Command::Report { source, arguments } => arguments.report(source, options),
        Command::Bench { source, arguments } => arguments.bench(source, options),
        Command::Diff { old, new, inputs, format, .. } => {
            format.print(&diff(old, new, inputs.is_given().then(|| inputs.get()).as_ref(), options)?)
        }
        Command::Verify { source, reference, input, min_cosine, min_agreement, format } => {
            let budget = Options { min_snr: options.quantize.and(options.min_snr), ..options.clone() };
            let results = verify(&source.model, reference.as_deref(), input.clone(), &budget)?;
            format.print(&results)?;
            results.check(Limits { snr_db: options.min_snr, cosine: *min_cosine, agreement: *min_agreement })
        }
    }
}

fn main() -> ExitCode {
    qfuse_runner::exit(execute(Command::parse()))
}
