//! Hands one kernel its operands and the memory for its results, packed where the call leaves out padding.

use super::{Arena, INLINE, Run};
use crate::cpu::{self, Call};
use crate::{inputs, plan::Place, program::Step};
use anyhow::Result;
use qfuse_ir::Op;
use qfuse_ir::padding::{Reading, Role};
use qfuse_kernels::Buffer;
use smallvec::SmallVec;

impl Arena {
    pub(super) fn kernel_step(&mut self, run: &Run, step: &Step) -> Result<()> {
        let (view, whole) = (|value| self.values.view(run, value), &self.values.sizes[step.results.start].shape);
        if let (None, Some(Role { packed: Some(axis), .. })) = (self.packs, &step.role) {
            let steps = run.plan.steps.iter().map(|&index| &run.program.steps[index]);
            let steps = steps.filter_map(|step| Some((&step.op, step.role.as_ref()?, &step.operands[..])));
            let outputs = run.plan.outputs.iter().filter_map(|&value| run.program.packed[value]);
            self.packs = Some(self.packer.choose(steps, outputs, run.program.padding, view, [whole[0], whole[*axis]]));
        }
        let role = step.role.as_ref().filter(|_| self.packs == Some(true));
        let operand = |position: usize| view(step.operands[position].expect("its role needs it"));
        let shapes =
            role.map(|role| self.packer.prepare(run.team, role, operand, whole, &mut self.rooms)).transpose()?;
        let packed_results: Option<SmallVec<[_; 6]>> = role.and_then(|role| role.packed).map(|axis| {
            step.results.clone().map(|value| self.packer.shape(&self.values.sizes[value].shape, axis)).collect()
        });
        // The results' buffers leave the arena for the step, which lets the operands borrow the rest.
        let places = &run.plan.places;
        if let (Place::Cache(cache), Some(&Some(past))) = (places[step.results.start], step.operands.get(3)) {
            let (present, past) = (&self.values.sizes[step.results.start].shape, &self.values.sizes[past].shape);
            self.values.caches[cache].reserve(present, past[past.len() - 2])?;
        }
        let mut buffers: SmallVec<[Option<Buffer>; 6]> =
            step.results.clone().map(|value| self.values.buffer(places[value]).map(std::mem::take)).collect();
        let outcome = {
            let is_result = |value: &usize| {
                matches!(places[*value], Place::Slot(_)) && places[*value] == places[step.results.start]
            };
            let view =
                |operand: &Option<usize>| Some(self.values.view(run, operand.filter(|value| !is_result(value))?));
            let mut operands: SmallVec<[_; INLINE]> = step.operands.iter().map(view).collect();
            for (position, reading) in role.iter().flat_map(|role| &role.operands).enumerate() {
                let (Some(view), Some(shapes)) = (&mut operands[position], &shapes) else { continue };
                if *reading != Reading::Whole {
                    let bytes =
                        if let Reading::Packed(_) = reading { view.bytes } else { self.rooms[position].bytes() };
                    view.shape = shapes[position].as_deref().unwrap_or(view.shape);
                    view.bytes = &bytes[..view.shape.iter().product::<usize>() * view.dtype.size()];
                }
            }
            let results = step.results.clone().zip(&mut buffers).map(|(value, buffer)| {
                let (dtype, size) = (run.program.types[value].dtype, &self.values.sizes[value]);
                let shape = packed_results.as_ref().map_or(&size.shape, |shapes| &shapes[value - step.results.start]);
                let bytes = buffer.as_mut().map(Buffer::bytes_mut);
                let bytes = if let Place::Slot(_) = places[value] {
                    bytes.map(|bytes| &mut bytes[..shape.iter().product::<usize>() * dtype.size()])
                } else {
                    bytes
                };
                cpu::Output { dtype, shape, bytes }
            });
            let symbols = |name: &str| Some(inputs::symbol(&run.program.inputs, run.inputs, name)?.1 as i64);
            // The past that a step appends to lies where its result does.
            let holder = |operand: usize| {
                if matches!(step.op, Op::Heads(_)) && operand == 3 {
                    Some(step.results.start)
                } else {
                    step.operands[operand]
                }
            };
            let capacity = |operand| {
                if let Place::Cache(cache) = places[holder(operand)?] {
                    Some(self.values.caches[cache].capacity)
                } else {
                    None
                }
            };
            // An input that stands for a cache is empty.
            let past =
                |position: usize| step.pasts[position - 1].filter(|_| role.is_none() && capacity(position).is_none());
            let call = Call {
                pasts: [1, 2].map(|position| past(position).map(|value| self.values.view(run, value))),
                capacity: &capacity,
                holds_residual: step.operands.iter().flatten().any(is_result),
                isa: run.program.isa,
                team: run.team,
                operands: &operands,
                weights: run.program.weights.of(step.node),
                spans: role.map(|role| (&self.packer.spans, role.packed.is_some())),
                symbols: &symbols,
            };
            cpu::execute(&step.op, &call, &mut results.collect::<SmallVec<[_; 6]>>(), &mut self.staging)
        };
        for (value, buffer) in step.results.clone().zip(buffers) {
            if let Some((place, buffer)) = self.values.buffer(places[value]).zip(buffer) {
                *place = buffer;
            }
        }
        outcome
    }
}
