//! The memory of one call, from its inputs to the outputs that it hands over.

mod arena;
mod step;
mod values;

use crate::cpu::{Team, Threads};
use crate::output::{Lease, Output, Returned};
use crate::plan::{Place, Plan};
use crate::program::Program;
use anyhow::{Context, Result};
use arena::Arena;
use qfuse_ir::TensorView;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use values::Size;

/// Enough for every fused operator's operands to stay on the stack.
const INLINE: usize = 16;

/// What one node took in one call.
#[derive(Clone, Default)]
pub(crate) struct Measured {
    pub time: Duration,
    pub multiply_adds: u64,
}

pub(crate) struct Workspace {
    arena: Arena,
    team: Team,
    returned: Arc<Returned>,
    /// The slots that the last call's outputs took away, with their sizes.
    leased: Vec<(usize, usize)>,
}

impl Workspace {
    pub fn new(program: &Program, threads: &Threads) -> Self {
        Self {
            arena: Arena::new(program),
            team: Team::new(threads),
            returned: Arc::new(Mutex::new((vec![], 2 * program.outputs.len()))),
            leased: vec![],
        }
    }

    /// A value's shape in the last call.
    pub fn shape(&self, value: usize) -> &[usize] {
        &self.arena.values.sizes[value].shape
    }

    pub fn run(
        &mut self,
        program: &Program,
        plan: &Arc<Plan>,
        inputs: &[TensorView],
        times: Option<&mut [Measured]>,
        mut take: impl FnMut(Output),
    ) -> Result<()> {
        self.refill()?;
        let run = Run { program, plan, inputs, team: &self.team };
        self.arena.run(&run, times)?;
        let values = &mut self.arena.values;
        for (&value, &is_alone) in plan.outputs.iter().zip(&plan.alone) {
            let (dtype, Size { shape, bytes, .. }) = (program.types[value].dtype, &values.sizes[value]);
            let slot = if let (Place::Slot(slot), true) = (plan.places[value], is_alone) { Some(slot) } else { None };
            let lease =
                slot.and_then(|slot| Lease::new(dtype, shape, &mut values.slots[slot], Arc::downgrade(&self.returned)));
            self.leased.extend(slot.filter(|_| lease.is_some()).map(|slot| (slot, *bytes)));
            take(lease.map_or_else(|| Output::Borrowed(values.view(&run, value)), Output::Leased));
        }
        Ok(())
    }

    fn refill(&mut self) -> Result<()> {
        while let Some(&(slot, bytes)) = self.leased.last() {
            let buffer = &mut self.arena.values.slots[slot];
            if let Ok((returned, _)) = self.returned.lock().as_deref_mut()
                && let Some(fitting) = returned.iter().rposition(|old| (bytes..=2 * bytes).contains(&old.bytes().len()))
            {
                *buffer = returned.remove(fitting);
            }
            buffer.reserve(bytes).context("no memory for an output")?;
            self.leased.pop();
        }
        Ok(())
    }
}

struct Run<'a> {
    program: &'a Program,
    plan: &'a Arc<Plan>,
    inputs: &'a [TensorView<'a>],
    team: &'a Team,
}
