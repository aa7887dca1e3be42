//! The CPU kernels. They take slices, know nothing of graphs and start no threads.
//! Each is written once over [`qfuse_simd::Simd`]; the [`Isa`] argument picks the compiled copy.

pub mod attention;
mod buffer;
pub mod codes;
pub mod elementwise;
pub mod gemm;
pub mod group;
mod matrix;
pub mod memory;
pub mod norm;
pub mod quantize;
pub mod softmax;
mod traffic;

pub use buffer::Buffer;
pub use matrix::{Matrix, MatrixMut};
pub use qfuse_simd::Isa;
pub use traffic::Traffic;
