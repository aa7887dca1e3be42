use crate::Real;
use serde::{Deserialize, Serialize};

/// A function of one element.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, strum::IntoStaticStr, strum::VariantArray,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Unary {
    Abs,
    Ceil,
    Cos,
    Erf,
    Exp,
    Floor,
    Gelu,
    GeluTanh,
    IsNan,
    Log,
    Neg,
    Not,
    Reciprocal,
    Relu,
    /// To the nearest integer, halves to even.
    Round,
    Sigmoid,
    Silu,
    Sin,
    Sqrt,
    Tanh,
}

impl Unary {
    pub const ALL: &[Self] = <Self as strum::VariantArray>::VARIANTS;

    pub fn gives_bool(self) -> bool {
        matches!(self, Self::IsNan | Self::Not)
    }

    pub fn takes_integers(self) -> bool {
        matches!(self, Self::Abs | Self::Neg | Self::Relu)
    }
}

/// A function of two elements of one type.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, strum::IntoStaticStr, strum::VariantArray,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Binary {
    Add,
    And,
    /// Truncates on integers.
    Div,
    Equal,
    Less,
    LessOrEqual,
    /// NaN if either operand is, like `Min`.
    Max,
    Min,
    Mul,
    Or,
    Pow,
    Sub,
}

impl Binary {
    pub const ALL: &[Self] = <Self as strum::VariantArray>::VARIANTS;

    pub fn gives_bool(self) -> bool {
        matches!(self, Self::And | Self::Or | Self::Equal | Self::Less | Self::LessOrEqual)
    }
}

/// One link of an element-wise chain. It changes a running value, which starts as the first operand.
/// Steps that need more operands take the next ones in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Step {
    Unary(Unary),
    /// `value ∘ operand`
    Binary(Binary),
    /// `operand ∘ value`
    Reversed(Binary),
    /// The first of two operands where the value is not zero, the second elsewhere.
    Select,
}

impl Step {
    pub fn operands(self) -> usize {
        match self {
            Self::Unary(_) => 0,
            Self::Binary(_) | Self::Reversed(_) => 1,
            Self::Select => 2,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Reduction {
    Sum,
    Mean,
    Max,
    Min,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum NormKind {
    Layer,
    Rms,
}

/// An 8-bit integer coding: `value = (code - zero) * scale`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Affine {
    pub scale: Real,
    pub zero: i32,
    pub signed: bool,
}

impl Affine {
    /// The same coding with its codes moved by 128 into the other type's range, where they are not there already.
    pub fn with_sign(self, signed: bool) -> Self {
        Self { zero: self.zero + 128 * (i32::from(self.signed) - i32::from(signed)), signed, ..self }
    }

    /// The lowest and the highest code.
    pub fn limits(self) -> (i32, i32) {
        if self.signed { (-128, 127) } else { (0, 255) }
    }
}
