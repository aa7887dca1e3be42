use anyhow::{Context, Result};
use clap::{Args, Parser};
use qfuse::verify::{Limits, verify};
use qfuse::{Attention, Machine, Options, Padding, Pooling, Quantize, TextOptions};
use qfuse::{bench::bench, qf, refuse_overwriting, report::Report};
use qfuse_runner::{BenchArgs, Format, MachineArgs, ReportArgs, RunArgs, ServeArgs, one_of, print};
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
    /// List the kernels, the rules that made them, and what did not fuse
    Report {
        #[command(flatten)]
        source: Source,
        #[command(flatten)]
        arguments: ReportArgs,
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
        arguments: BenchArgs,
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
    /// Real inputs, which make quantization more accurate: a folder with one .npz a batch or, with a tokenizer, a .txt or .jsonl file
    #[arg(long, value_name = "DIR|FILE")]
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
    #[arg(long, conflicts_with = "keep_padding")]
    skip_padding: bool,
    /// Take text, with this tokenizer and the length limit and labels of the files beside it
    #[arg(long, value_name = "tokenizer.json")]
    tokenizer: Option<PathBuf>,
    /// Cut longer texts [default: the tokenizer's limit]
    #[arg(long, value_name = "N", requires = "tokenizer")]
    max_tokens: Option<usize>,
    /// Answer a text with one vector of length 1, where the model gives one for each token
    #[arg(long, value_parser = one_of::<Pooling>(), requires = "tokenizer")]
    pooling: Option<Pooling>,
    #[command(flatten)]
    machine: MachineArgs,
}

impl Source {
    fn options(&self) -> Result<Options> {
        let Machine { target, f16, cpu } = self.machine.machine()?;
        let text = |tokenizer| TextOptions { tokenizer, max_tokens: self.max_tokens, pooling: self.pooling };
        Ok(Options {
            quantize: self.quantize,
            calibration: self.calibration.clone().map(Into::into),
            min_snr: self.min_snr,
            keep_float: self.keep_float.clone(),
            attention: self.attention,
            attention_scales: self.attention_scales.clone(),
            no_fuse: self.no_fuse,
            disabled_rules: self.disable_rule.clone(),
            padding: self.skip_padding.then_some(Padding::Skip).or(self.machine.keep_padding.then_some(Padding::Keep)),
            text: self.tokenizer.clone().map(text),
            target,
            f16,
            cpu,
            interrupt: Default::default(),
        })
    }
}

fn compile(source: &Source, options: &Options, output: &Path, executable: bool) -> Result<()> {
    let others = [&source.tokenizer, &source.calibration, &source.attention_scales].map(Option::as_deref);
    refuse_overwriting(output, &others.into_iter().flatten().chain([&*source.model]).collect::<Vec<_>>())?;
    let model = qfuse::load(&source.model, options)?;
    if executable {
        let own = std::env::current_exe().context("cannot find this program's own file")?;
        qfuse::save_executable(&model, own.with_file_name(""), output)?;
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
    let (Command::Compile { source, .. }
    | Command::Run { source, .. }
    | Command::Serve { source, .. }
    | Command::Report { source, .. }
    | Command::Verify { source, .. }
    | Command::Bench { source, .. }) = &command;
    let (path, options) = (&source.model, &source.options()?);
    let load = || qfuse::load(path, options);
    match &command {
        Command::Compile { output, executable, .. } => compile(source, options, output, *executable),
        Command::Run { arguments, .. } => arguments.run(path, options.into(), load),
        Command::Serve { arguments, .. } => arguments.serve(load()?, options.into()),
        Command::Report { arguments, .. } => arguments.print(&load()?, options.into()),
        Command::Bench { arguments, .. } => arguments.format.print(&bench(path, &arguments.inputs(), options)?),
        Command::Verify { reference, input, min_cosine, min_agreement, format, .. } => {
            let options = Options { min_snr: source.min_snr.filter(|_| source.quantize.is_some()), ..options.clone() };
            let results = verify(path, reference.as_deref(), input.clone(), &options)?;
            format.print(&results)?;
            results.check(Limits { snr_db: source.min_snr, cosine: *min_cosine, agreement: *min_agreement })
        }
    }
}

fn main() -> ExitCode {
    qfuse_runner::exit(execute(Command::parse()))
}
