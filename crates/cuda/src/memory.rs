//! Lays a call's buffers out in one arena.

use crate::array::Memory;
use crate::lower::{FAULT, Lowered};
use itertools::Itertools;
use qfuse_runtime::Slots;

/// Buffers start on a multiple of this, and are never smaller.
const GRAIN: usize = 256;

/// The arena starts with the inputs, then the record of a fault, then the outputs, so that one copy takes the first two
/// to the card and one brings the last two back.
pub(crate) struct Layout {
    /// For each buffer.
    pub offsets: Vec<usize>,
    pub end_of_inputs: usize,
    pub end_of_outputs: usize,
    pub size: usize,
}

impl Layout {
    pub fn new(lowered: &Lowered) -> Self {
        let Lowered { buffers, inputs, outputs, launches, .. } = lowered;
        let size_of = |buffer: usize| buffers[buffer].max(1).next_multiple_of(GRAIN);
        let scratch = |memory: &Memory| if let Memory::Scratch(buffer) = memory { Some(*buffer) } else { None };
        let mut last_use = vec![0; buffers.len()];
        for (step, launch) in launches.iter().enumerate() {
            launch.memories().filter_map(scratch).for_each(|buffer| last_use[buffer] = step);
        }
        let (mut slots, mut places) = (Slots::default(), vec![None; buffers.len()]);
        let mut lasting = |buffers: Vec<usize>| {
            buffers
                .into_iter()
                .unique()
                .for_each(|buffer| places[buffer] = Some(slots.take(size_of(buffer), usize::MAX)));
            slots.sizes().iter().sum()
        };
        let end_of_inputs = lasting(inputs.iter().flatten().copied().chain([FAULT]).collect());
        let end_of_outputs = lasting(outputs.iter().filter_map(|output| scratch(&output.memory)).collect());
        for (step, launch) in launches.iter().enumerate() {
            for buffer in launch.memories().filter_map(scratch) {
                places[buffer].get_or_insert_with(|| slots.take(size_of(buffer), last_use[buffer]));
            }
            slots.end_step(step);
        }
        let starts = slots.sizes().iter().scan(0, |end, size| Some(std::mem::replace(end, *end + size))).collect_vec();
        let offsets = places.iter().map(|place| place.map_or(0, |slot| starts[slot])).collect();
        Self { offsets, end_of_inputs, end_of_outputs, size: slots.sizes().iter().sum() }
    }
}
