//! Element types and scalar operations: the vocabulary that the graph and the kernels share.

mod dtype;
mod element;
mod minifloat;
mod operation;
mod products;

pub use dtype::DType;
pub use element::{E4M3, E4M3Fnuz, E5M2, E5M2Fnuz, E8M0, Element, Flag, Hif8, I4, U4};
pub use half::{bf16, f16};
pub use minifloat::{Minifloat, e8m0, hifloat8};
pub use operation::{Affine, Binary, NormKind, Reduction, Step, Unary};
pub use products::{Bend, BlockFormat, Code, Products, Role};

/// An `f32` attribute that can be hashed and compared.
pub type Real = ordered_float::OrderedFloat<f32>;

/// How many channels the Hadamard rotation mixes.
pub const ROTATION_BLOCK: usize = 64;
/// How many 4-bit weights along the summed axis share a multiplier.
pub const NIBBLE_GROUP: usize = 32;
