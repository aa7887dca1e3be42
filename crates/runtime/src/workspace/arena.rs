//! The loop that runs a plan's steps, and those of nested graphs.

use super::values::{Size, Values};
use super::{Measured, Run};
use crate::plan::{Place, Plan};
use crate::program::{Program, Step};
use crate::{Packer, cache::Cache, cpu, inputs, nested};
use anyhow::{Context, Result, ensure};
use qfuse_ir::{Op, Padding, TensorView};
use qfuse_kernels::{Buffer, memory::Errand};
use std::{collections::HashMap, sync::Arc, time::Instant};

pub(super) struct Arena {
    pub values: Values,
    /// Room that a kernel's threads share for the length of a step.
    pub staging: Buffer,
    /// The plan whose sizes the last call left, if they are complete.
    sized_for: Option<Arc<Plan>>,
    /// By step and body.
    nested: HashMap<(usize, usize), Arena>,
    pub packer: Packer,
    /// Whether this call packs its tokens, once that is decided.
    pub packs: Option<bool>,
    /// A step's operands that had to be packed or made whole, by position.
    pub rooms: Vec<Buffer>,
}

impl Arena {
    pub fn new(program: &Program) -> Self {
        let fixed = |ty: &qfuse_ir::Type| Size::new(ty.dtype, ty.shape.clone()?).ok();
        let sizes = program.types.iter().map(|ty| fixed(ty).unwrap_or_default()).collect();
        Self {
            values: Values { sizes, ..Values::default() },
            staging: Buffer::default(),
            sized_for: None,
            nested: HashMap::new(),
            packer: Packer::default(),
            packs: None,
            rooms: vec![],
        }
    }

    pub fn run(&mut self, run: &Run, mut times: Option<&mut [Measured]>) -> Result<()> {
        self.packs = None;
        let mut outcome = self.steps(run, times.as_deref_mut());
        if outcome.is_err() && self.packs == Some(true) {
            // So that the message has the caller's shapes and positions.
            self.packer.keep_all();
            self.packs = Some(false);
            outcome = self.steps(run, times);
        }
        let outputs = &run.plan.outputs;
        for (index, &value) in
            outputs.iter().enumerate().filter(|_| outcome.is_ok() && run.program.padding == Padding::Skip)
        {
            let place = run.plan.places[value];
            if let (Some(1), Place::Slot(slot)) = (run.program.packed[value], place)
                && outputs[..index].iter().all(|&earlier| run.plan.places[earlier] != place)
            {
                self.packer.zero_padding(&mut self.values.slots[slot].bytes_mut()[..self.values.sizes[value].bytes]);
            }
        }
        outcome
    }

    fn steps(&mut self, run: &Run, mut times: Option<&mut [Measured]>) -> Result<()> {
        let Run { program, plan, .. } = *run;
        let mut sized = self.sized_for.take().is_some_and(|last| Arc::ptr_eq(&last, plan)) && plan.shapes_follow_inputs;
        for (&value, &input) in program.input_values.iter().zip(run.inputs) {
            if !sized || self.values.sizes[value].shape[..] != *input.shape {
                (self.values.sizes[value], sized) = (Size::of(input)?, false);
            }
        }
        self.values.slots.resize_with(self.values.slots.len().max(plan.slots), Buffer::default);
        self.values.caches.resize_with(plan.caches, Cache::default);
        let weights_of = |&index: &usize| program.weights.of(program.steps[index].node);
        let mut coming = plan.steps.iter().filter_map(weights_of).skip(1);
        for &index in &plan.steps {
            if weights_of(&index).is_some() {
                run.team.foresee(Errand::new(program.isa, coming.next().unwrap_or_default()));
            }
            let (step, start) = (&program.steps[index], times.is_some().then(Instant::now));
            let sizing = if sized { Ok(()) } else { self.values.infer(run, step) };
            sizing.and_then(|()| self.step(run, index)).with_context(|| step.origin.describe(&step.op))?;
            if let Some((times, start)) = times.as_deref_mut().zip(start) {
                times[step.node] = Measured { time: start.elapsed(), multiply_adds: self.multiply_adds(step) };
            }
        }
        self.sized_for = Some(plan.clone());
        Ok(())
    }

    /// Those of a step that has just run.
    fn multiply_adds(&self, step: &Step) -> u64 {
        let shape = |value: usize| &self.values.sizes[value].shape[..];
        let operand = |position: usize| step.operands[position].map_or(&[][..], shape);
        let spans = step
            .role
            .as_ref()
            .filter(|_| self.packs == Some(true))
            .map(|role| (&self.packer.spans, role.packed.is_some()));
        cpu::multiply_adds(&step.op, operand, shape(step.results.start), spans) as u64
    }

    fn step(&mut self, run: &Run, index: usize) -> Result<()> {
        let step = &run.program.steps[index];
        match step.op {
            Op::Input(_) | Op::Constant(_) | Op::Reshape => Ok(()),
            _ if step.op.sizes_itself() => self.self_sizing_step(run, index),
            _ => self.kernel_step(run, step),
        }
    }

    fn self_sizing_step(&mut self, run: &Run, index: usize) -> Result<()> {
        let step = &run.program.steps[index];
        let operands: Vec<_> =
            step.operands.iter().map(|operand| operand.map(|value| self.values.view(run, value))).collect();
        let call_body = |body: usize, inputs: &[TensorView]| {
            let (program, plan) = &step.bodies[body];
            inputs::check_all(&program.inputs, inputs)?;
            let (arena, inner) = (self.nested.entry((index, body)), Run { program, plan, inputs, team: run.team });
            let arena = arena.or_insert_with(|| Self::new(program));
            arena.run(&inner, None)?;
            // A result may be a capture, which lives in the very slots that are about to be written.
            Ok(plan.outputs.iter().map(|&value| arena.values.view(&inner, value).to_tensor()).collect())
        };
        let results = match &step.foreign {
            Some(kernel) => kernel(&operands)?,
            None => nested::run(&step.op, &operands, &run.program.types[step.results.clone()], call_body)?,
        };
        ensure!(results.len() == step.results.len(), "it gave {} results", results.len());
        for (value, tensor) in step.results.clone().zip(results) {
            let ty = &run.program.types[value];
            ensure!(inputs::fits(ty, tensor.view()), "it gave {tensor:?} in place of {ty}");
            self.values.set_size(run, value, Size::of(tensor.view())?, false)?;
            if let Place::Slot(slot) = run.plan.places[value] {
                self.values.slots[slot].take(tensor.bytes().len()).copy_from_slice(tensor.bytes());
            }
        }
        Ok(())
    }
}
