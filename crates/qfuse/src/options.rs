use crate::Calibration;
use anyhow::ensure;
use qfuse_cuda::Target;
use qfuse_feeds::TextOptions;
use qfuse_fuse::Fusion;
use qfuse_ir::{Cause, Graph, Miss, Padding, Text};
use qfuse_measure::Machine;
pub use qfuse_quantize::Precision as Quantize;
use qfuse_runtime::{Cpu, Session};
use std::path::{Path, PathBuf};
use std::sync::{Arc, atomic::AtomicBool};

/// How to compile and run. By default everything is fused and nothing is approximated.
#[derive(Clone, Debug, Default)]
pub struct Options {
    pub quantize: Option<Quantize>,
    /// Real inputs, on which codings are chosen and the error is measured. Without them, made-up ones check the result.
    pub calibration: Option<Calibration>,
    /// The least signal-to-noise ratio of any float output, in decibels. By default, [`Quantize::default_min_snr`].
    pub min_snr: Option<f64>,
    /// Glob patterns. Nodes with a part of their name or module path that matches one are not quantized.
    pub keep_float: Vec<String>,
    /// By default, each attention is quantized with the layers where the budget allows.
    pub attention: Option<Attention>,
    /// A JSON file of scales for [`Attention::Fp8`].
    pub attention_scales: Option<PathBuf>,
    /// Runs one kernel for each plain operator.
    pub no_fuse: bool,
    pub disabled_rules: Vec<String>,
    /// Compiling or loading fails unless the model has each of these, and misses it nowhere.
    pub require_fused: Vec<Fusion>,
    /// By default what a `.qf` was compiled with, or else [`Padding::Exact`].
    pub padding: Option<Padding>,
    /// A tokenizer for the model to keep, so that it takes text.
    pub text: Option<TextOptions>,
    pub target: Target,
    /// On a GPU, float layers and attentions multiply f16 numbers and sum in f32.
    pub f16: bool,
    /// For compiling, and for whatever runs on the CPU.
    pub cpu: Cpu,
    /// Set it from another thread to make compiling fail soon, with [`Cause::Interrupted`].
    pub interrupt: Arc<AtomicBool>,
}

impl From<&Options> for Machine {
    fn from(options: &Options) -> Self {
        Self { target: options.target, f16: options.f16, cpu: options.with_fallback().cpu }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "kebab-case")]
pub enum Attention {
    Float,
    Int8,
    /// e4m3fnuz under static scales, from `attention_scales` or from `calibration`.
    Fp8,
    Fp8Block,
    Mxfp8,
    Hif8,
}

impl Options {
    /// The same, fused, with no precision given up.
    pub(crate) fn exact(&self) -> Self {
        Self {
            disabled_rules: self.disabled_rules.clone(),
            require_fused: self.require_fused.clone(),
            padding: self.padding,
            cpu: self.cpu,
            interrupt: self.interrupt.clone(),
            ..Self::default()
        }
    }

    /// For the float graph of plain operators, which everything else is held against.
    pub(crate) fn plain(&self) -> Self {
        Self { no_fuse: true, padding: None, require_fused: vec![], ..self.exact() }
    }

    pub(crate) fn check_fused(&self, graph: &Graph, misses: &[Miss]) -> anyhow::Result<()> {
        let checked = self.require_fused.iter().try_for_each(|fusion| fusion.require(graph, misses));
        checked.map_err(|error| Cause::Options.tag(error))
    }

    /// Fails if writing `target` would replace a file that these options or `others` name, or that belongs to one.
    pub fn refuse_overwriting(&self, target: &Path, others: &[&Path]) -> anyhow::Result<()> {
        let mut files: Vec<PathBuf> = self.text.iter().flat_map(TextOptions::files).collect();
        files.extend(self.attention_scales.clone());
        if let Some(Calibration::Folder(path)) = &self.calibration {
            files.push(path.clone());
        }
        if target.exists() {
            files.extend(others.iter().flat_map(|model| qfuse_import::external_files(model)));
        }
        qfuse_ir::refuse_overwriting(
            target,
            &files.iter().map(PathBuf::as_path).chain(others.iter().copied()).collect::<Vec<_>>(),
        )
    }

    /// Makes a compiled graph ready to run on this target.
    pub fn session(&self, graph: &Graph) -> anyhow::Result<Session> {
        Machine::from(self).open(graph)
    }

    pub(crate) fn text(&self, graph: &Graph) -> anyhow::Result<Option<Text>> {
        self.text.as_ref().map(|text| text.read(graph)).transpose().map_err(|error| Cause::Options.tag(error))
    }

    /// Refuses options that would have no effect, or that lack another.
    pub(crate) fn check(&self) -> anyhow::Result<()> {
        self.check_each().map_err(|error| Cause::Options.tag(error))
    }

    fn check_each(&self) -> anyhow::Result<()> {
        let (is_static, is_given) = (self.attention == Some(Attention::Fp8), self.attention_scales.is_some());
        let calibrates = self.quantize.is_some() || is_static && !is_given;
        let has_budget = self.min_snr.is_some() || !self.keep_float.is_empty();
        ensure!(
            self.quantize.is_some() || !has_budget,
            "a least SNR and nodes to keep in float have no effect without quantization"
        );
        ensure!(self.min_snr.is_none_or(f64::is_finite), "the least SNR is not a number of decibels");
        ensure!(!self.no_fuse || self.require_fused.is_empty(), "nothing can be required to fuse with fusion off");
        self.target.cuda(self.f16)?;
        ensure!(is_static || !is_given, "attention scales are for fp8 attention alone");
        ensure!(
            !is_static || is_given || self.calibration.is_some(),
            "fp8 attention needs calibration or attention scales"
        );
        ensure!(
            calibrates || self.calibration.is_none(),
            "calibration has no effect without quantization or fp8 attention"
        );
        Ok(())
    }

    /// Whether any precision is given up.
    pub(crate) fn approximates(&self) -> bool {
        self.quantize.is_some() || self.attention.is_some_and(|attention| attention != Attention::Float)
    }
}
