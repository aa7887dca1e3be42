//! Runs graphs. A [`Session`] checks a call's inputs and hands them to a [`Backend`], of which the CPU's is here.

mod backend;
mod cache;
mod cpu;
mod decoder;
mod fallback;
mod host;
mod inputs;
mod nested;
mod output;
mod packing;
mod plan;
mod program;
mod session;
mod slots;
mod workspace;

pub use backend::{Backend, Profile, Span};
pub use decoder::Decoder;
pub use fallback::{Fallback, ForeignKernel};
pub use output::{Lease, Output};
pub use packing::Packer;
pub use qfuse_kernels::Isa;
pub use session::{Cpu, Session};
pub use slots::Slots;
pub use {cpu::peak_rate, cpu::strides_of, inputs::symbol};
