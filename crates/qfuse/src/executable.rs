use crate::{Model, Tract, qf};
use anyhow::{Result, ensure};
use std::path::Path;

/// Writes a program that runs the model by itself. `runners` is the folder that the `qfuse` command is installed in.
pub fn save_executable(model: &Model, runners: impl AsRef<Path>, target: impl AsRef<Path>) -> Result<()> {
    let name = if Tract::is_needed_by(&model.graph) { "qfuse-runner-tract" } else { "qfuse-runner" };
    let runner = runners.as_ref().join(format!("{name}{}", std::env::consts::EXE_SUFFIX));
    ensure!(runner.is_file(), "{} is missing; `cargo install` and `pip install` put it there", runner.display());
    qf::save_executable(model, &runner, target.as_ref())
}
