//! One stage at one set of shapes, as a CUDA graph.

use crate::array::Memory;
use crate::device::{Allocation, Bound, Captured, Device};
use crate::lower::{FAULT, Lowered};
use crate::memory::Layout;
use crate::weights::Weight;
use anyhow::Result;
use itertools::Itertools;
use qfuse_ir::TensorView;
use qfuse_runtime::{Output, Profile, Span};
use std::time::{Duration, Instant};
use std::{collections::HashMap, sync::Arc};

/// Work is repeated for about this long to time it, so that starting it and waiting for it do not count.
const TIMED: Duration = Duration::from_millis(4);
/// How often a launch that is timed alone is repeated within its graph.
const REPEATS: u32 = 8;

pub(crate) struct Replay {
    graph: Captured,
    launches: Vec<Bound>,
    lowered: Lowered,
    layout: Layout,
    arena: Arc<Allocation>,
    _weights: Vec<Arc<Allocation>>,
}

fn time(device: &Device, graph: &Captured) -> Result<Duration> {
    let mean_of = |count: u32| -> Result<Duration> {
        let start = Instant::now();
        (0..count).try_for_each(|_| graph.start())?;
        device.finish().map(|()| start.elapsed() / count)
    };
    mean_of(1)?;
    mean_of(TIMED.div_duration_f32(mean_of(1)?).ceil() as u32)
}

impl Replay {
    pub fn new(
        device: &Device,
        lowered: Lowered,
        layout: Layout,
        arena: Arc<Allocation>,
        weights: HashMap<Weight, Arc<Allocation>>,
    ) -> Result<Self> {
        let address_of = |memory: &Memory| match memory {
            Memory::Scratch(buffer) => arena.address + layout.offsets[*buffer] as u64,
            Memory::Weight(weight) => weights[weight].address,
        };
        let launches: Vec<Bound> = lowered.launches.iter().map(|launch| launch.bind(address_of)).try_collect()?;
        // SAFETY: the replay holds the arena and the weights.
        let graph = unsafe { device.capture(launches.iter()) }?;
        Ok(Self { graph, launches, lowered, layout, arena, _weights: weights.into_values().collect() })
    }

    /// `staging` mirrors the start of the arena.
    pub fn run(
        &self,
        device: &Device,
        staging: &mut [u8],
        inputs: &[TensorView],
        take: &mut dyn FnMut(Output),
    ) -> Result<()> {
        let Layout { offsets, end_of_inputs, end_of_outputs, .. } = &self.layout;
        for (input, buffer) in inputs.iter().zip(&self.lowered.inputs) {
            buffer
                .iter()
                .for_each(|&buffer| staging[offsets[buffer]..][..input.bytes.len()].copy_from_slice(input.bytes));
        }
        let fault = offsets[FAULT]..offsets[FAULT] + 16;
        staging[fault.clone()].fill(0);
        // SAFETY: both ranges lie in the arena, and the staging memory is left alone until the stream has finished.
        let started = unsafe {
            device.upload(self.arena.address, &staging[..*end_of_inputs]).and_then(|()| self.graph.start()).and_then(
                |()| {
                    device.download(&mut staging[fault.start..*end_of_outputs], self.arena.address + fault.start as u64)
                },
            )
        };
        device.finish().and(started)?;
        let [check, value] = bytemuck::pod_read_unaligned::<[i64; 2]>(&staging[fault]);
        if check > 0 {
            return Err(self.lowered.checks[check as usize - 1].error(value));
        }
        for output in &self.lowered.outputs {
            let stored = match &output.memory {
                Memory::Scratch(buffer) => staging[offsets[*buffer]..].into(),
                Memory::Weight(weight) => weight.bytes(),
            };
            let bytes = &stored[..output.count() * output.dtype.size()];
            take(Output::Borrowed(TensorView { dtype: output.dtype, shape: &output.shape, bytes }));
        }
        Ok(())
    }

    /// On the inputs of its last run. No launch writes what it reads, so each can be repeated by itself.
    pub fn profile(&self, device: &Device) -> Result<Profile> {
        let whole = time(device, &self.graph)?;
        let span = |(bound, launch): (&Bound, &crate::launch::Launch)| -> Result<Span> {
            // SAFETY: the replay holds the arena and the weights.
            let graph = unsafe { device.capture(std::iter::repeat_n(bound, REPEATS as usize)) }?;
            Ok(Span { node: launch.node, launch: Some(launch.name), time: time(device, &graph)? / REPEATS })
        };
        Ok(Profile {
            spans: self.launches.iter().zip(&self.lowered.launches).map(span).try_collect()?,
            device: Some(whole),
        })
    }
}
