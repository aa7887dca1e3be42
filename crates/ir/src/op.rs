use crate::fused::{Attention, Ending, Linear, Norm, View};
use crate::window::{Convolution, Pooling, Window};
use crate::{Binary, DType, Dim, Graph, NormKind, Real, Reduction, Step, Tensor, Type, Unary};
use serde::{Deserialize, Serialize};
use std::hash::{Hash, Hasher};
use std::{ops::Range, sync::Arc};

/// An operator with its attributes. Operands are listed in brackets, optional ones with `?`.
/// Element-wise operands broadcast as in NumPy. The serialized form is part of the `.qf` format.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, strum::IntoStaticStr)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Op {
    Input(Port),
    #[serde(skip)]
    Constant(Tensor),
    /// Integers computed from the sizes of the graph's inputs.
    Sizes(Sizes),
    /// \[x]
    Shape,
    /// \[start, limit, delta], on integers.
    Range,
    /// \[x]
    Cast(DType),
    /// \[condition, then, otherwise]
    Where,
    /// \[x, shape]. One size may be -1; a 0 means zero.
    Reshape,
    /// \[x, shape]
    Expand,
    /// \[x]
    Transpose(Vec<usize>),
    /// \[x, start, end], with ONNX's clamping.
    Slice {
        axis: usize,
        step: i64,
    },
    /// \[x, ...]
    Concat(usize),
    /// \[table, indices]
    Gather(usize),
    /// \[x]. The reduced axes stay, with size 1.
    Reduce {
        reduction: Reduction,
        axes: Range<usize>,
    },
    /// \[x], along the last axis.
    Softmax,
    /// \[x, weight?, shift?], along the last axis.
    Normalize {
        kind: NormKind,
        epsilon: Real,
    },
    /// \[a, b], both of rank 2 or more.
    Matmul,
    /// \[a, b, a's zero point?, b's zero point?]. The zero points are constant along the summed axis.
    MatmulInteger,
    /// \[image, weights, the image's zero point?, the weights' zero point?], in f32 or from codes to `i32`.
    Convolve(Convolution),
    /// \[image]
    Pool {
        window: Window,
        pooling: Pooling,
    },
    /// \[x, scale, zero point?]
    Quantize(DType),
    /// \[codes, scale, zero point?]
    Dequantize,
    /// \[x] to unsigned codes, one scale and one zero point.
    DynamicQuantize,
    /// \[x, smoothing?]: `x * smoothing` to unsigned codes, with a scale and a zero point for each token.
    QuantizeTokens,
    /// The same after an orthonormal Hadamard rotation of each block of channels.
    QuantizeRotated,
    /// \[x, smoothing?]: `x * smoothing` to signed codes from -127 to 127, with only a scale.
    QuantizeSymmetric,
    /// \[x] to e4m3 codes, and for each token the scale that takes its largest magnitude to the largest code.
    QuantizeFp8,
    /// \[condition, captures...]. The bodies for true and for false each take the captures.
    #[serde(skip)]
    If(Bodies),
    /// \[trip count?, condition?, carried values..., captures...] to the carried values and the stacked scan outputs.
    /// The body takes the turn, the condition, the carried values and the captures, in that order.
    /// It gives the next condition, the carried values and one element of each scan output.
    #[serde(skip)]
    Loop {
        body: Bodies,
        carried: usize,
    },
    /// \[inputs?...], for an operator that a fallback runs.
    Foreign(Arc<Foreign>),

    /// \[x, operands...], all read as f32.
    Chain(Vec<Step>),
    /// \[table, indices, scale?, zero point?]: rows of a table as f32. A scale is one number, or one a row.
    Lookup,
    Linear(Linear),
    /// \[term, term?, term?, weight?, shift?] to the result in f32, the sum, and the result in its own type.
    Norm(Norm),
    /// A `Norm` whose terms are each the four operands of a `Lookup`. One without indices is read row by row.
    Embed(Norm),
    /// \[three terms, weight?, shift?, smoothing?, weight?, shift?, smoothing?]: two norms of one sum, to that sum and
    /// the symmetric codes and scales of each.
    TwinNorm(Norm),
    Attention(Attention),
    /// \[source, cos?, sin?, past?]: the viewed source, rotated by half-turned pairs, after its past along the tokens.
    Heads(View),

    #[serde(untagged)]
    Unary(Unary),
    #[serde(untagged)]
    Binary(Binary),
}

/// A named input or output.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Port {
    pub name: String,
    #[serde(rename = "type")]
    pub ty: Type,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Sizes {
    pub dtype: DType,
    pub scalar: bool,
    pub elements: Vec<Dim>,
}

/// An ONNX node that qfuse has no kernel for.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Foreign {
    /// The ONNX operator, for reports.
    pub operator: String,
    /// All that the fallback needs to run it, in a form of the fallback's choosing.
    pub definition: Vec<u8>,
    /// The element types are binding. The shapes are checked against each call's, where they are fixed.
    pub results: Vec<Type>,
}

/// The graphs inside a node.
#[derive(Clone, Debug)]
pub struct Bodies(pub Arc<[Graph]>);

impl PartialEq for Bodies {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Bodies {}

impl Hash for Bodies {
    fn hash<H: Hasher>(&self, state: &mut H) {
        Arc::as_ptr(&self.0).hash(state);
    }
}

impl Op {
    /// The most operands that a chain has.
    pub const CHAIN_OPERANDS: usize = 6;

    pub fn name(&self) -> &'static str {
        match self {
            Self::Unary(op) => op.into(),
            Self::Binary(op) => op.into(),
            _ => self.into(),
        }
    }

    /// The operator of this name, if it has no attributes.
    pub fn without_attributes(name: &str) -> Option<Self> {
        serde_json::from_value(name.into()).ok()
    }

    /// The number of operands, absent ones included, unless it varies.
    pub fn arity(&self) -> Option<usize> {
        let ending = self.ending().and_then(|ending| ending.op().arity()).map_or(0, |arity| arity - 1);
        let own = match self {
            Self::Concat(_) | Self::If(_) | Self::Loop { .. } | Self::Foreign(_) => return None,
            Self::Input(_) | Self::Constant(_) | Self::Sizes(_) => 0,
            Self::Shape | Self::Cast(_) | Self::Transpose(_) | Self::Reduce { .. } => 1,
            Self::Softmax | Self::Pool { .. } | Self::DynamicQuantize | Self::QuantizeFp8 | Self::Unary(_) => 1,
            Self::Reshape | Self::Expand | Self::Gather(_) | Self::Matmul | Self::Binary(_) => 2,
            Self::QuantizeTokens | Self::QuantizeRotated | Self::QuantizeSymmetric => 2,
            Self::Range | Self::Where | Self::Slice { .. } | Self::Normalize { .. } => 3,
            Self::Quantize(_) | Self::Dequantize => 3,
            Self::MatmulInteger | Self::Convolve(_) | Self::Lookup | Self::Heads(_) => 4,
            Self::Norm(_) => 5,
            Self::Chain(_) => Self::CHAIN_OPERANDS,
            Self::Linear(_) | Self::Attention(_) => 8,
            Self::TwinNorm(_) => 9,
            Self::Embed(_) => 14,
        };
        Some(own + ending)
    }

    /// The operands whose elements, not only their shapes, decide the shape of the result.
    pub fn size_operands(&self) -> Range<usize> {
        match self {
            Self::Reshape | Self::Expand => 1..2,
            Self::Slice { .. } => 1..3,
            Self::Range => 0..3,
            _ => 0..0,
        }
    }

    /// Whether it does work on tensors. Sources, size arithmetic and free views do not.
    pub fn is_kernel(&self) -> bool {
        !matches!(self, Self::Input(_) | Self::Constant(_) | Self::Sizes(_) | Self::Shape | Self::Reshape)
    }

    pub fn bodies(&self) -> &[Graph] {
        match self {
            Self::If(bodies) | Self::Loop { body: bodies, .. } => &bodies.0,
            _ => &[],
        }
    }

    /// Whether the shapes of its results are known only once it has run.
    pub fn sizes_itself(&self) -> bool {
        matches!(self, Self::If(_) | Self::Loop { .. } | Self::Foreign(_))
    }

    pub fn ending(&self) -> Option<Ending> {
        match self {
            Self::Linear(Linear { ending, .. }) | Self::Attention(Attention { ending, .. }) => *ending,
            Self::Norm(norm) | Self::Embed(norm) => norm.ending,
            _ => None,
        }
    }

    /// This operator with another ending, if it can have one.
    pub fn with_ending(&self, new: Option<Ending>) -> Option<Self> {
        let mut op = self.clone();
        match &mut op {
            Self::Linear(Linear { ending, .. }) | Self::Attention(Attention { ending, .. }) => *ending = new,
            Self::Norm(norm) | Self::Embed(norm) => norm.ending = new,
            _ => return None,
        }
        Some(op)
    }

    /// For an operator with an ending: the operator without it, and how many operands are that one's.
    pub fn before_ending(&self) -> Option<(Self, usize, Ending)> {
        let (ending, body) = (self.ending()?, self.with_ending(None)?);
        let arity = body.arity()?;
        Some((body, arity, ending))
    }
}
