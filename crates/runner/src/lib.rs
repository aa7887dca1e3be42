//! The program that `qfuse compile --executable` puts in front of a `.qf`, and the parts of it that the `qfuse`
//! command shares. It holds the runtime alone: no importer and no rules.

use anyhow::{Context, Result};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, Parser};
use qfuse_cuda::Target;
use qfuse_ir::{npz, qf, refuse_overwriting};
use qfuse_runtime::{Cpu, Fallback, Isa, Session};
use std::path::{Path, PathBuf};
use std::{num::NonZero, process::ExitCode, str::FromStr};

#[derive(Args)]
pub struct MachineArgs {
    /// The most threads to use [default: as many as the process may run]
    #[arg(long, value_name = "N")]
    threads: Option<NonZero<usize>>,
    /// Instruction set: amx, avx512-vnni, avx-vnni, avx2, neon-i8mm, neon-dotprod or portable
    /// [default: the best that the processor has]
    #[arg(long, value_name = "NAME")]
    isa: Option<String>,
    /// Where the model runs. cuda-portable keeps to the kernels that every GPU from Ampere on has
    #[arg(long, value_parser = one_of::<Target>(), default_value = "cpu")]
    pub target: Target,
    /// On a GPU, multiply f16 numbers in float layers and attentions
    #[arg(long)]
    pub f16: bool,
}

pub fn one_of<T>() -> impl TypedValueParser<Value = T>
where
    T: strum::VariantNames + FromStr<Err = strum::ParseError> + Clone + Send + Sync + 'static,
{
    PossibleValuesParser::new(T::VARIANTS).try_map(|name| name.parse::<T>())
}

impl MachineArgs {
    pub fn cpu(&self) -> Result<Cpu> {
        let isa = self.isa.as_deref().map(str::parse::<Isa>).transpose().map_err(anyhow::Error::msg)?;
        Ok(Cpu::new(isa, self.threads))
    }
}

#[derive(Args)]
pub struct RunArgs {
    /// Arrays named as the model's inputs
    #[arg(short, long, value_name = "IN.npz")]
    input: PathBuf,
    /// Where to write arrays named as the model's outputs
    #[arg(short, long, value_name = "OUT.npz")]
    output: PathBuf,
}

impl RunArgs {
    /// Opens `model` only once the inputs have been read, which fails faster.
    pub fn run(&self, model: &Path, open: impl FnOnce() -> Result<Session>) -> Result<()> {
        refuse_overwriting(&self.output, &[&self.input, model])?;
        let feed = npz::read(&self.input)?;
        let outputs = open()?.run(&feed).with_context(|| format!("cannot run on {}", self.input.display()))?;
        npz::write(&self.output, &outputs)
    }
}

/// Exit status 1, with the reason on standard error, for a refusal.
pub fn exit(outcome: Result<()>) -> ExitCode {
    outcome.map_or_else(
        |error| {
            eprintln!("error: {}", format!("{error:#}").replace(char::is_control, "\u{fffd}"));
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

/// A model compiled by qfuse.
#[derive(Parser)]
#[command(version, about = None)]
enum Command {
    /// Run the model on arrays from a file
    Run {
        #[command(flatten)]
        files: RunArgs,
        #[command(flatten)]
        machine: MachineArgs,
    },
}

pub fn main(fallback: Option<&'static dyn Fallback>) -> ExitCode {
    let Command::Run { files, machine } = Command::parse();
    let open = |own: &Path| machine.target.open(&qf::load(own)?.graph, Cpu { fallback, ..machine.cpu()? }, machine.f16);
    exit(
        std::env::current_exe()
            .context("cannot find this program's own file")
            .and_then(|own| files.run(&own, || open(&own))),
    )
}
