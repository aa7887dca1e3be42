use qfuse_runtime::Cpu;
use std::path::PathBuf;

/// How to compile and run. By default everything is fused and nothing is approximated.
#[derive(Clone, Debug, Default)]
pub struct Options {
    pub quantize: Option<Quantize>,
    /// A folder with one `.npz` of inputs for each batch, from which activations are smoothed.
    pub calibration: Option<PathBuf>,
    /// By default, as `quantize` has it.
    pub attention: Option<Attention>,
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
}

impl Options {
    pub(crate) fn attention(&self) -> Attention {
        self.attention.unwrap_or(if self.quantize.is_some() { Attention::Int8 } else { Attention::Float })
    }

    /// Whether any precision is given up.
    pub(crate) fn approximates(&self) -> bool {
        self.quantize.is_some() || self.attention() != Attention::Float
    }
}
