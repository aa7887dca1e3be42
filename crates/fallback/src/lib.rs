//! Runs rare operators on tract, one node at a time, and only in the forms that are known to work there.
//! The importer calls [`define`], and the runtime a [`Kernel`]. This crate depends on neither.

mod checked;
mod contain;
mod define;
mod guards;
mod kernel;
mod model;
mod rule;

pub use checked::checked;
pub use contain::contained;
pub use define::define;
pub use kernel::Kernel;
pub use model::Operand;
pub use rule::Checked;
