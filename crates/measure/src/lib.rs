//! Describes compiled models and times them. It needs no compiler, so executables have it too.

pub mod bench;
mod gpu;
mod kernel;
mod machine;
pub mod report;
mod savings;
mod table;
pub mod timing;

pub use machine::Machine;
pub use table::table;
