//! The program that `qfuse compile --executable` puts in front of a `.qf`, and the parts of it that the `qfuse`
//! command shares. It holds no importer and no rules.

mod arguments;
mod output;
mod program;
mod run;
mod serve;

pub use arguments::{BenchArgs, InputArgs, MachineArgs, one_of};
pub use output::{Format, exit, print};
pub use program::main;
pub use run::RunArgs;
pub use serve::{ServeArgs, Server};
