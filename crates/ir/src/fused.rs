//! The attributes of the fused operators. Their meaning is their expansion into plain ones.

use crate::window::Convolution;
use crate::{Bend, DType, NormKind, Op, Products, Real, Unary};
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

/// A quantizer that runs on an operator's first result. Its other operands and its results follow the operator's own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Ending {
    PerToken,
    Rotated,
    Symmetric,
    Fp8,
    /// With one scale and one zero point.
    Static(DType),
    Dynamic,
}

impl Ending {
    pub fn op(self) -> Op {
        match self {
            Self::PerToken => Op::QuantizeTokens,
            Self::Rotated => Op::QuantizeRotated,
            Self::Symmetric => Op::QuantizeSymmetric,
            Self::Fp8 => Op::QuantizeFp8,
            Self::Static(dtype) => Op::Quantize(dtype),
            Self::Dynamic => Op::DynamicQuantize,
        }
    }
}

/// `last_activation(activation(x · weights + bias) + residual)`, for constant weights or for any integer ones.
///
/// Operands: x, weights, bias?, residual?, and for integer codes x's scale? and zero point? (constant along a row) and
/// the weights' scale? and zero point? (one a column).
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Linear {
    pub form: Form,
    pub activation: Option<Unary>,
    pub last_activation: Option<Unary>,
    pub ending: Option<Ending>,
}

/// What kind of product a linear layer starts with.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Form {
    #[default]
    Matrix,
    /// The weights have a row for each column of the result.
    Transposed,
    /// Codes `[.., blocks, size]` by codes `[blocks, size, columns]`, with the scales of each block on both sides.
    Blocks,
    /// Constant 4-bit weights. In the place of zero points they have a multiplier for each group of rows and column.
    Nibbles,
    Convolution(Convolution),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Norm {
    pub kind: NormKind,
    pub epsilon: Real,
    /// The type that the terms are cast to and added in.
    pub sum: DType,
    /// The type that the result is rounded to.
    pub rounding: DType,
    pub ending: Option<Ending>,
}

impl Norm {
    pub fn in_f32(kind: NormKind, epsilon: Real) -> Self {
        Self { kind, epsilon, sum: DType::F32, rounding: DType::F32, ending: None }
    }
}

/// `softmax(bend(scale · q · kᵀ) + mask) · v`. Operands: the sources of q, kᵀ and v, mask?, and for static products the
/// scales of q, kᵀ, v and the probabilities, each of which broadcasts to its tensor.
/// A boolean mask is 0 where it is true and -∞ elsewhere.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Attention {
    pub scale: Real,
    pub bend: Option<Bend>,
    pub products: Products,
    /// How q `[.., L, D]`, kᵀ `[.., D, S]` and v `[.., S, Dv]` are read from their sources.
    pub views: [View; 3],
    /// Writes `[.., L, H·Dv]` in place of `[.., H, L, Dv]`.
    pub merge_heads: bool,
    /// Rows whose softmax is NaN weigh every value by zero.
    pub zero_undefined_rows: bool,
    pub ending: Option<Ending>,
}

/// Cuts heads out of the last axis, if there are any, then transposes, and then repeats each head.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct View {
    pub heads: Option<Heads>,
    pub order: Vec<usize>,
    /// How many query heads share each head.
    pub group: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Heads {
    pub first_column: usize,
    pub count: usize,
    pub width: usize,
}

impl View {
    pub fn whole(rank: usize) -> Self {
        Self { heads: None, order: (0..rank).collect(), group: 1 }
    }

    /// Rearranges something that the source has for each axis, such as sizes or strides.
    /// `split` gives the two entries that replace the last one when heads are cut.
    pub fn arrange<T: Clone>(&self, source: &[T], split: impl Fn(Heads) -> [T; 2]) -> SmallVec<[T; 5]> {
        let kept = source.len() - usize::from(self.heads.is_some());
        let entry = |&axis: &usize| match self.heads {
            Some(heads) if axis >= kept => split(heads)[axis - kept].clone(),
            _ => source[axis].clone(),
        };
        self.order.iter().map(entry).collect()
    }

    /// For operand `index` of an attention over `[batch, heads, ..]`, the axis of its source that runs over tokens.
    pub fn token_axis(&self, index: usize) -> Option<usize> {
        let [0, _, rows, columns] = self.order[..] else { return None };
        Some(if index == 1 { columns } else { rows }).filter(|&axis| axis + usize::from(self.heads.is_some()) < 3)
    }

    /// Whether the kernel can read this view as operand `index`: rows must be contiguous, and for keys either way.
    pub fn is_readable(&self, index: usize) -> bool {
        let rank = self.order.len();
        rank >= 2 && (self.order[rank - 1] == rank - 1 || index == 1 && self.order[rank - 2] == rank - 1)
    }
}
