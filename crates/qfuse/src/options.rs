use anyhow::ensure;
use qfuse_runtime::Cpu;
use std::path::PathBuf;

/// How to compile and run. By default everything is fused and nothing is approximated.
#[derive(Clone, Debug, Default)]
pub struct Options {
    pub quantize: Option<Quantize>,
    /// A folder with one `.npz` of inputs for each batch, from which scales are measured.
    pub calibration: Option<PathBuf>,
    /// By default, as `quantize` has it.
    pub attention: Option<Attention>,
    /// A JSON file of scales for [`Attention::Fp8`].
    pub attention_scales: Option<PathBuf>,
    /// Runs one kernel for each plain operator.
    pub no_fuse: bool,
    pub disabled_rules: Vec<String>,
    pub cpu: Cpu,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "kebab-case")]
pub enum Quantize {
    Int8,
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
    pub(crate) fn attention(&self) -> Attention {
        self.attention.unwrap_or(if self.quantize.is_some() { Attention::Int8 } else { Attention::Float })
    }

    /// The same with no precision given up.
    pub(crate) fn exact(&self) -> Self {
        Self { quantize: None, calibration: None, attention: None, attention_scales: None, ..self.clone() }
    }

    /// Refuses options that would have no effect, or that lack another.
    pub(crate) fn check(&self) -> anyhow::Result<()> {
        let (is_static, is_given) = (self.attention == Some(Attention::Fp8), self.attention_scales.is_some());
        let calibrates = self.quantize.is_some() || is_static && !is_given;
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
        self.quantize.is_some() || self.attention() != Attention::Float
    }
}
