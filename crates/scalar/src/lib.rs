//! Element types and scalar operations: the vocabulary that the graph and the kernels share.

mod dtype;
mod element;
mod operation;
mod products;

pub use dtype::DType;
pub use element::{Element, Flag};
pub use half::{bf16, f16};
pub use operation::{Affine, Binary, NormKind, Reduction, Step, Unary};
pub use products::Products;

/// An `f32` attribute that can be hashed and compared.
pub type Real = ordered_float::OrderedFloat<f32>;
