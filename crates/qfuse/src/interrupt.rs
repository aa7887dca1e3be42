//! Lets another thread stop a compilation.

use crate::Options;
use anyhow::{Result, anyhow};
use qfuse_ir::{Cause, Engine, Graph, Prepared};
use std::sync::atomic::Ordering;

impl Options {
    pub(crate) fn check_interrupt(&self) -> Result<()> {
        match self.interrupt.load(Ordering::Relaxed) {
            true => Err(Cause::Interrupted.tag(anyhow!("it was interrupted"))),
            false => Ok(()),
        }
    }
}

/// Every stage runs graphs all along, to fold constants or to measure, so that is where they can be stopped.
impl Engine for Options {
    fn prepare(&self, graph: &Graph) -> Result<Prepared<'_>> {
        self.check_interrupt()?;
        let run = self.cpu.prepare(graph)?;
        Ok(Box::new(move |feed| self.check_interrupt().and_then(|()| run(feed))))
    }
}
