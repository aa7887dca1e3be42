//! Decides which steps a set of outputs needs and where each value lives. Nothing here depends on a call's sizes.

use crate::Slots;
use crate::cpu::{RESIDUAL, adds_in_place};
use crate::program::{Program, Step};
use itertools::Itertools;
use qfuse_ir::{Dim, Op};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Place {
    /// Not needed, and not written.
    Nowhere,
    Input(usize),
    /// In the step with this index.
    Constant(usize),
    /// A slot of the arena, which values share when their lives do not overlap.
    Slot(usize),
    /// Keys or values that outlive the call.
    Cache(usize),
}

pub(crate) struct Plan {
    pub steps: Vec<usize>,
    pub places: Vec<Place>,
    pub slots: usize,
    pub caches: usize,
    pub outputs: Vec<usize>,
    /// For each output, whether no other lies in the same place.
    pub alone: Vec<bool>,
    /// Whether the shapes of the inputs decide all others.
    pub shapes_follow_inputs: bool,
}

/// Whether a kernel can do without writing a result: the floats under an ending, or a norm's sum and narrow copy.
fn is_optional(step: &Step, result: usize) -> bool {
    match (&step.op, result) {
        (Op::TwinNorm(_), 0) | (Op::Norm(_) | Op::Embed(_), 1 | 2) => true,
        (op, _) => result == 0 && op.ending().is_some(),
    }
}

/// The slot of a residual that the step could add its products to where it lies, if nothing else needed it.
fn residual_slot(program: &Program, step: &Step, places: &[Place]) -> Option<usize> {
    let (residual, result) = ((*step.operands.get(RESIDUAL)?)?, step.results.start);
    let Place::Slot(slot) = places[residual] else { return None };
    let [old, new] = [residual, result].map(|value| program.types[value].shape.as_ref());
    let is_alike = old.zip(new).is_some_and(|(old, new)| old == new && new.iter().all(Dim::is_known));
    let readings = step.operands.iter().flatten().filter(|&&value| places[value] == places[residual]).count();
    let fits = is_alike && readings == 1 && program.packed[residual] == program.packed[result];
    (fits && adds_in_place(&step.op, &program.types[step.operands[1]?])).then_some(slot)
}

impl Plan {
    pub fn new(program: &Program, outputs: &[usize]) -> Self {
        Self::with_caches(program, outputs, &[])
    }

    /// `caches` lists, in order, the steps whose results stay in place from call to call.
    pub fn with_caches(program: &Program, outputs: &[usize], caches: &[usize]) -> Self {
        let outputs: Vec<usize> = outputs.iter().map(|&output| program.output_values[output]).collect();
        // The last step that reads each value, directly or through a reshape of it.
        let mut last_use = vec![None; program.types.len()];
        outputs.iter().for_each(|&value| last_use[value] = Some(usize::MAX));
        caches.iter().for_each(|&step| last_use[program.steps[step].results.start] = Some(usize::MAX));
        let mut steps = vec![];
        for (index, step) in program.steps.iter().enumerate().rev() {
            if step.results.clone().any(|value| last_use[value].is_some()) {
                steps.push(index);
                for (position, &value) in step.operands.iter().flatten().enumerate() {
                    let is_view = step.op == Op::Reshape && position == 0;
                    last_use[value] =
                        last_use[value].max(if is_view { last_use[step.results.start] } else { Some(index) });
                }
            }
        }
        steps.reverse();

        let mut places = vec![Place::Nowhere; program.types.len()];
        program.input_values.iter().enumerate().for_each(|(input, &value)| places[value] = Place::Input(input));
        let mut slots = Slots::default();
        for &index in &steps {
            let step = &program.steps[index];
            for (result, value) in step.results.clone().enumerate() {
                places[value] = match (&step.op, step.operands.first()) {
                    (Op::Input(_), _) => continue,
                    (Op::Constant(_), _) => Place::Constant(index),
                    (Op::Reshape, Some(&Some(source))) => places[source],
                    _ if caches.binary_search(&index).is_ok() => {
                        Place::Cache(caches.partition_point(|&step| step < index))
                    }
                    _ if last_use[value].is_none() && is_optional(step, result) => Place::Nowhere,
                    _ => {
                        let ty = &program.types[value];
                        let bytes = &ty.shape.as_ref().map_or(Dim::Unknown, Dim::product) * &ty.dtype.size().into();
                        let last_step = last_use[value].unwrap_or(index);
                        let residual = residual_slot(program, step, &places).filter(|_| result == 0);
                        let inherited = residual.and_then(|slot| slots.inherit(slot, index, last_step));
                        Place::Slot(inherited.unwrap_or_else(|| slots.take(bytes, last_step)))
                    }
                };
            }
            slots.end_step(index);
        }

        let follows = |step: &Step| {
            let is_known =
                |value: usize| program.types[value].elements.as_ref().is_some_and(|all| all.iter().all(Dim::is_known));
            !step.op.sizes_itself() && step.operands[step.op.size_operands()].iter().flatten().copied().all(is_known)
        };
        // Values of unknown size share slots, so only sizing each one makes room for it.
        let shapes_follow_inputs =
            steps.iter().all(|&index| follows(&program.steps[index])) && slots.sizes().iter().all(Dim::is_known);
        let sharers = outputs.iter().map(|&value| places[value]).counts();
        let alone = outputs.iter().map(|&value| sharers[&places[value]] == 1).collect();
        Self { alone, steps, places, slots: slots.sizes().len(), caches: caches.len(), outputs, shapes_follow_inputs }
    }
}
