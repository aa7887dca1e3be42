//! The options that an executable has in common with the `qfuse` command.

use crate::Format;
use anyhow::{Context, Result};
use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use qfuse_cuda::Target;
use qfuse_feeds::Inputs;
use qfuse_measure::Machine;
use qfuse_runtime::{Cpu, Isa};
use std::{num::NonZero, path::PathBuf, str::FromStr};

pub fn one_of<T>() -> impl TypedValueParser<Value = T>
where
    T: strum::VariantNames + FromStr<Err = strum::ParseError> + Clone + Send + Sync + 'static,
{
    PossibleValuesParser::new(T::VARIANTS).try_map(|name| name.parse::<T>())
}

#[derive(Args)]
#[command(next_display_order = 200)]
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
    target: Target,
    /// On a GPU, multiply f16 numbers in float layers and attentions
    #[arg(long)]
    f16: bool,
    /// Compute padding tokens even where they cannot reach an output
    #[arg(long)]
    pub keep_padding: bool,
}

impl MachineArgs {
    pub fn machine(&self) -> Result<Machine> {
        let isa = self.isa.as_deref().map(str::parse::<Isa>).transpose().map_err(anyhow::Error::msg)?;
        self.target.cuda(self.f16)?;
        Ok(Machine { target: self.target, f16: self.f16, cpu: Cpu::new(isa, self.threads) })
    }
}

#[derive(Args)]
pub struct InputArgs {
    /// Inputs as `run` takes them, or a folder of .npz files
    #[arg(short, long, value_name = "FILE|DIR")]
    input: Vec<PathBuf>,
    /// Make inputs up, with this size for a named axis [default: 1 for a first axis, 128 for others]
    #[arg(long, value_name = "NAME=SIZE", value_parser = named_size, conflicts_with = "input")]
    dim: Vec<(String, usize)>,
}

#[derive(Args)]
pub struct BenchArgs {
    #[command(flatten)]
    pub inputs: InputArgs,
    #[arg(long, value_enum, default_value = "text")]
    pub format: Format,
}

fn named_size(text: &str) -> Result<(String, usize)> {
    let (name, size) = text.rsplit_once('=').context("expected NAME=SIZE")?;
    Ok((name.into(), size.parse()?))
}

impl InputArgs {
    pub fn is_given(&self) -> bool {
        !self.input.is_empty() || !self.dim.is_empty()
    }

    /// Made up, unless files are named.
    pub fn get(&self) -> Inputs {
        if self.input.is_empty() { Inputs::Generated(self.dim.clone()) } else { self.input.clone().into() }
    }
}
