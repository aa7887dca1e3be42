//! The options that say how to compile and run a model.

use anyhow::Result;
use clap::Args;
use qfuse::{Attention, Fusion, Machine, Options, Padding, Pooling, Quantize, TextOptions};
use qfuse_runner::{MachineArgs, one_of};
use std::path::PathBuf;

#[derive(Args)]
pub struct Source {
    /// An .onnx file or a compiled .qf
    pub model: PathBuf,
    #[command(flatten)]
    pub options: OptionArgs,
}

#[derive(Args)]
#[command(next_display_order = 100)]
pub struct OptionArgs {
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
    /// Fail unless the model has this, and it fuses everywhere; may be repeated
    #[arg(long, value_name = "WHAT", value_parser = one_of::<Fusion>(), value_delimiter = ',', conflicts_with = "no_fuse")]
    require_fused: Vec<Fusion>,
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

impl OptionArgs {
    pub fn get(&self) -> Result<Options> {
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
            require_fused: self.require_fused.clone(),
            padding: self.skip_padding.then_some(Padding::Skip).or(self.machine.keep_padding.then_some(Padding::Keep)),
            text: self.tokenizer.clone().map(text),
            target,
            f16,
            cpu,
            interrupt: Default::default(),
        })
    }
}
