//! What a session keeps on the GPU: its weights, one arena, and a replay for each recent set of shapes.

use crate::array::Memory;
use crate::device::{Allocation, Device, Pinned};
use crate::lower::Lowered;
use crate::memory::Layout;
use crate::packed::{Choice, Chooser};
use crate::replay::Replay;
use crate::weights::Weight;
use crate::{Card, Cuda, fixed, lower};
use anyhow::{Context, Result};
use indexmap::IndexMap;
use qfuse_ir::{Graph, Tensor, TensorView};
use qfuse_runtime::{Cpu, Output, Profile};
use std::collections::HashMap;
use std::sync::{Arc, Weak};

const MOST_REPLAYS: usize = 256;
/// Up to this size, the arena grows in doublings, because growing it discards every replay.
const MOST_DOUBLED: usize = 1 << 28;

/// A stage that runs on the GPU.
pub(crate) struct Region {
    id: [usize; 2],
    sizing_inputs: Vec<bool>,
    chooser: Option<Chooser>,
    /// It folds the arithmetic on sizes.
    cpu: Cpu,
}

/// A region, the tokens that it leaves out, and of each input its shape and the bytes that decide sizes.
type Key = ([usize; 2], Option<Choice>, Vec<(Vec<usize>, Vec<u8>)>);

/// A call to a region, with the tokens that it needs.
pub(crate) struct Call<'a> {
    given: &'a [TensorView<'a>],
    chosen: Option<(Choice, [Tensor; 5])>,
}

impl Call<'_> {
    fn choice(&self) -> Option<Choice> {
        self.chosen.as_ref().map(|(choice, _)| *choice)
    }

    /// The given ones, and then the tables of the choice.
    fn inputs(&self) -> Vec<TensorView<'_>> {
        self.given.iter().copied().chain(self.chosen.iter().flat_map(|(_, tables)| tables).map(Tensor::view)).collect()
    }
}

impl Region {
    pub fn new(graph: &Graph, id: [usize; 2], cpu: Cpu) -> Result<Self> {
        Ok(Self { id, sizing_inputs: fixed::sizing_inputs(graph), chooser: Chooser::new(graph, cpu)?, cpu })
    }

    pub fn call<'a>(&mut self, graph: &Graph, given: &'a [TensorView<'a>]) -> Result<Call<'a>> {
        Ok(Call { given, chosen: self.chooser.as_mut().map_or(Ok(None), |chooser| chooser.choose(graph, given))? })
    }

    pub fn lower(&self, graph: &Graph, call: &Call, cuda: Cuda, card: Card) -> Result<Lowered> {
        let choice = self.chooser.as_ref().zip(call.choice());
        lower::lower(&fixed::fix(graph, &call.inputs(), choice, &self.cpu)?, cuda, card)
    }

    fn key(&self, call: &Call) -> Key {
        let part = |(view, &sizes): (&TensorView, &bool)| {
            (view.shape.to_vec(), if sizes { view.bytes.to_vec() } else { vec![] })
        };
        (self.id, call.choice(), call.given.iter().zip(&self.sizing_inputs).map(part).collect())
    }
}

pub(crate) struct Gpu {
    cuda: Cuda,
    /// The most recently used is last.
    replays: IndexMap<Key, Replay>,
    /// A weight stays for as long as a replay reads it.
    weights: HashMap<Weight, Weak<Allocation>>,
    arena: Option<Arc<Allocation>>,
    staging: Pinned,
    device: Device,
}

fn roomy(size: usize) -> usize {
    if size <= MOST_DOUBLED { size.next_power_of_two() } else { size }
}

impl Gpu {
    pub fn open(cuda: Cuda) -> Result<Self> {
        let device = Device::open()?;
        let (replays, weights) = Default::default();
        Ok(Self { cuda, replays, weights, arena: None, staging: device.pin(0)?, device })
    }

    pub fn run(
        &mut self,
        region: &mut Region,
        graph: &Graph,
        inputs: &[TensorView],
        take: &mut dyn FnMut(Output),
    ) -> Result<()> {
        self.device.enter()?;
        let call = region.call(graph, inputs)?;
        let (key, card) = (region.key(&call), self.device.card);
        let known = self.replays.shift_remove(&key);
        let replay = known.map_or_else(|| self.record(region.lower(graph, &call, self.cuda, card)?), Ok)?;
        let outcome = replay.run(&self.device, self.staging.bytes(), &call.inputs(), take);
        self.replays.insert(key, replay);
        outcome
    }

    pub fn profile_last(&self) -> Result<Profile> {
        self.replays.last().context("nothing has run")?.1.profile(&self.device)
    }

    fn weight(&mut self, weight: &Weight) -> Result<Arc<Allocation>> {
        if let Some(allocation) = self.weights.get(weight).and_then(Weak::upgrade) {
            return Ok(allocation);
        }
        let bytes = weight.bytes();
        let allocation = Arc::new(self.device.allocate(bytes.len(), "for a weight")?);
        // SAFETY: the allocation has this size, and the copy is finished at once.
        unsafe { self.device.upload(allocation.address, &bytes) }.and_then(|()| self.device.finish())?;
        weight.release_pages();
        self.weights.insert(weight.clone(), Arc::downgrade(&allocation));
        Ok(allocation)
    }

    fn record(&mut self, lowered: Lowered) -> Result<Replay> {
        self.device.load(&lowered.launches)?;
        let mut weights = HashMap::new();
        for memory in lowered.launches.iter().flat_map(|launch| launch.memories()) {
            if let Memory::Weight(weight) = memory {
                weights.insert(weight.clone(), self.weight(weight)?);
            }
        }
        let layout = Layout::new(&lowered);
        let arena = match self.arena.take().filter(|arena| arena.size >= layout.size) {
            Some(arena) => arena,
            None => {
                self.replays.clear();
                Arc::new(self.device.allocate(roomy(layout.size), "for the values of a call")?)
            }
        };
        self.arena = Some(arena.clone());
        if self.staging.bytes().len() < layout.end_of_outputs {
            self.staging = self.device.pin(roomy(layout.end_of_outputs))?;
        }
        self.replays.drain(..(self.replays.len() + 1).saturating_sub(MOST_REPLAYS));
        self.weights.retain(|_, allocation| allocation.strong_count() > 0);
        Replay::new(&self.device, lowered, layout, arena, weights)
    }
}
