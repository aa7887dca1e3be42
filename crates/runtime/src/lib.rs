//! Runs graphs. A [`Session`] is an immutable program, a plan for each set of requested outputs, and a pool of
//! workspaces, one for each call in flight.

mod cache;
mod cpu;
mod decoder;
mod fallback;
mod inputs;
mod nested;
mod output;
mod plan;
mod program;
mod session;
mod workspace;

pub use decoder::Decoder;
pub use fallback::{Fallback, ForeignKernel};
pub use output::{Lease, Output};
pub use qfuse_kernels::Isa;
pub use session::{Cpu, Session};
