use crate::{DType, Real};
use serde::{Deserialize, Serialize};

/// The numbers that an attention multiplies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Products {
    Float,
    /// Codes scaled per token (queries, and keys less their mean) and per channel (values).
    /// The weights are rounded to 255 levels before they are normalised.
    Int8,
    /// Codes of the queries, keys, values and probabilities under given scales.
    /// The probabilities are rounded after they are normalised.
    Static([Code; 4]),
    /// Codes scaled by block. The weights are multiplied by `p_scale` and rounded before they are normalised.
    Blocks {
        format: BlockFormat,
        p_scale: Real,
    },
}

impl Products {
    /// Block scales with the format's own probability scale.
    pub fn blocks(format: BlockFormat) -> Self {
        Self::Blocks { format, p_scale: format.default_p_scale().into() }
    }

    /// How far below its row's highest a mask must be to hide a key from that query.
    pub fn hiding_gap(self) -> f32 {
        match self {
            // Covers the -10000 of older models, and so keeps padding out of the statistics over keys.
            Self::Int8 => 5e3,
            // No score bridges this, so nothing is approximated.
            _ => 1e30,
        }
    }
}

/// An 8-bit type with its zero point, which is 0 for floats.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Code {
    pub dtype: DType,
    pub zero: i32,
}

impl Code {
    pub fn is_valid(self) -> bool {
        let fits = |(low, high): (f32, f32)| (low..=high).contains(&(self.zero as f32));
        self.dtype.is_byte_code()
            && self.dtype.code_range().is_some_and(fits)
            && (self.zero == 0 || self.dtype.is_integer())
    }
}

impl From<DType> for Code {
    fn from(dtype: DType) -> Self {
        Self { dtype, zero: 0 }
    }
}

/// A way to scale the queries, keys and values of one head by block.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum BlockFormat {
    /// e4m3fn, with a power of two for 32 channels of a query or key, or for 32 tokens of a value's channel.
    Mxfp8,
    /// e4m3fn, with an f32 scale for a run of tokens.
    Fp8,
    /// The same in HiFloat8.
    Hif8,
}

/// Which operand of an attention a tensor is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Query,
    Key,
    Value,
}

impl BlockFormat {
    /// What is added to a block's largest magnitude before an f32 scale is made of it.
    pub const GUARD: f32 = 1e-8;

    pub fn dtype(self) -> DType {
        if self == Self::Hif8 { DType::Hif8 } else { DType::E4M3 }
    }

    pub fn default_p_scale(self) -> f32 {
        if self == Self::Mxfp8 { 256.0 } else { 1.0 }
    }

    /// The code that a block's largest magnitude maps to. Under MXFP8, that is its power of two.
    pub fn top(self) -> f32 {
        match self {
            Self::Mxfp8 => 256.0,
            Self::Fp8 => 448.0,
            Self::Hif8 => 15.0,
        }
    }

    /// The tokens of a block, and its channels unless it has them all.
    pub fn block(self, role: Role) -> (usize, Option<usize>) {
        match (self, role) {
            (Self::Mxfp8, Role::Value) => (32, Some(1)),
            (Self::Mxfp8, _) => (1, Some(32)),
            (_, Role::Query) => (128, None),
            (Self::Hif8, Role::Value) => (512, None),
            _ => (256, None),
        }
    }

    pub fn allows_p_scale(self, p_scale: f32) -> bool {
        let smallest = if self == Self::Hif8 { crate::hifloat8::decode(1) } else { crate::Minifloat::E4M3FN.decode(1) };
        self.dtype().code_range().is_some_and(|(_, largest)| (smallest..=largest).contains(&p_scale))
    }
}

/// What happens to an attention's scores before the mask is added.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Bend {
    /// `factor · tanh(scores)`
    Tanh { factor: Real },
    /// `factor ·` the scores rounded to a code, less its zero point.
    Round { code: Code, factor: Real },
}
