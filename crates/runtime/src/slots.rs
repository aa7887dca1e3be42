use std::{collections::HashMap, hash::Hash};

/// Shares memory between values whose lives do not overlap. A slot is reused by values of the same size, which may be
/// symbolic, the most recently freed and so warmest first.
pub struct Slots<Size> {
    sizes: Vec<Size>,
    free: HashMap<Size, Vec<usize>>,
    expiring: HashMap<usize, Vec<usize>>,
}

impl<Size> Default for Slots<Size> {
    fn default() -> Self {
        Self { sizes: vec![], free: HashMap::new(), expiring: HashMap::new() }
    }
}

impl<Size: Clone + Eq + Hash> Slots<Size> {
    /// A slot for a value that lives until the end of `last_step`.
    pub fn take(&mut self, size: Size, last_step: usize) -> usize {
        let slot = self.free.get_mut(&size).and_then(Vec::pop).unwrap_or_else(|| {
            self.sizes.push(size);
            self.sizes.len() - 1
        });
        self.expiring.entry(last_step).or_default().push(slot);
        slot
    }

    /// Lets a value that lives until `last_step` take over a slot, if its own value's life ends with `step`.
    pub(crate) fn inherit(&mut self, slot: usize, step: usize, last_step: usize) -> Option<usize> {
        let expiring = self.expiring.get_mut(&step)?;
        expiring.remove(expiring.iter().position(|&other| other == slot)?);
        self.expiring.entry(last_step).or_default().push(slot);
        Some(slot)
    }

    pub fn end_step(&mut self, step: usize) {
        for slot in self.expiring.remove(&step).unwrap_or_default() {
            self.free.entry(self.sizes[slot].clone()).or_default().push(slot);
        }
    }

    pub fn sizes(&self) -> &[Size] {
        &self.sizes
    }
}
