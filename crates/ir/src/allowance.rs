//! Bounds what folding makes in all. One step can double a constant, so a few dozen could fill any memory.

use crate::Tensor;
use anyhow::{Result, ensure};
use std::collections::HashSet;

/// Real models fold each weight a few times, to cast, transpose or scale it, and make a few masks besides.
const TIMES_GIVEN: usize = 16;
const BESIDES: usize = 1 << 28;

/// Counts elements.
#[derive(Default)]
pub(crate) struct Allowance {
    given: usize,
    made: usize,
    /// The addresses of the constants that are counted, since nested graphs meet them again.
    seen: HashSet<usize>,
}

impl Allowance {
    /// Whether the constant is new.
    pub fn note(&mut self, constant: &Tensor) -> bool {
        self.seen.insert(constant.bytes().as_ptr().addr())
    }

    pub fn earn(&mut self, constant: &Tensor) {
        self.given += if self.note(constant) { constant.count() } else { 0 };
    }

    pub fn spend(&mut self, elements: usize) -> Result<()> {
        self.made = self.made.saturating_add(elements);
        let most = TIMES_GIVEN * self.given + BESIDES;
        ensure!(self.made <= most, "folding the model's constants would make more than the limit of {most} elements");
        Ok(())
    }
}
