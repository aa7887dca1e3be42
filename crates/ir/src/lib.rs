//! The graph that every stage of qfuse reads and writes: its operators, types and symbolic sizes, and its files.

mod atomic;
mod build;
mod dim;
mod expand;
mod fold;
pub mod fused;
mod graph;
pub mod infer;
mod layout;
mod model;
pub mod npz;
mod op;
pub mod padding;
mod part;
pub mod qf;
mod tensor;
pub mod text;
mod tie;
mod tokens;
mod types;
pub mod window;

pub use atomic::{refuse_overwriting, write_atomically};
pub use build::{Builder, Engine, Prepared};
pub use dim::Dim;
pub use graph::{Graph, Node, NodeId, Operands, Origin, Value, Values};
pub use model::{Accuracy, Miss, Model};
pub use op::{Bodies, Foreign, Op, Port, Sizes};
pub use padding::Padding;
pub use part::Part;
pub use qfuse_scalar::*;
pub use tensor::{Feed, Tensor, TensorView};
pub use tokens::TokenAxes;
pub use types::{Shape, Type, show_shape};
