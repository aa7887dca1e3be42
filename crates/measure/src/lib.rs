//! Describes compiled models and times them. It needs no compiler, so executables have it too.

pub mod bench;
mod machine;
pub mod report;
mod savings;
mod table;

pub use machine::Machine;
pub use table::table;
