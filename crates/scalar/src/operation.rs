use crate::Code;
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
    /// Sets the value aside and starts another from the operand.
    Save,
    /// `what was set aside ∘ value`
    Combine(Binary),
}

impl Step {
    pub fn operands(self) -> usize {
        match self {
            Self::Unary(_) | Self::Combine(_) => 0,
            Self::Binary(_) | Self::Reversed(_) | Self::Save => 1,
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
    /// The other things that the norm kernel can do to a row. This one leaves it as it is.
    Identity,
    /// SiLU of the first half, times the second half.
    SiluMul,
    Softmax,
}

/// One scale for some codes: `value = (code - zero) * scale`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Affine {
    pub scale: f32,
    pub code: Code,
}
