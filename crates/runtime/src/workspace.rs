//! The memory and the sizes of one call, and the loop that runs a plan's steps in it.

use crate::cache::Cache;
use crate::cpu::{self, Call, Team, Threads};
use crate::output::{Lease, Output, Returned};
use crate::packing::Packer;
use crate::plan::{Place, Plan};
use crate::program::{Program, Step};
use crate::{inputs, nested};
use anyhow::{Context, Result, ensure};
use qfuse_ir::infer::{self, Known};
use qfuse_ir::padding::{Reading, Role};
use qfuse_ir::{DType, Dim, Element, Op, Padding, Shape, TensorView, show_shape, with_element};
use qfuse_kernels::Buffer;
use smallvec::SmallVec;
use std::time::{Duration, Instant};
use std::{collections::HashMap, sync::Arc, sync::Mutex};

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

/// A value's size in the current call.
#[derive(Clone, Default)]
struct Size {
    dims: Shape,
    shape: SmallVec<[usize; 5]>,
    bytes: usize,
}

impl Size {
    fn new(dtype: DType, dims: Shape) -> Result<Self> {
        let too_large = || format!("a tensor of shape {} is too large", show_shape(&dims));
        let shape: SmallVec<_> = dims.iter().map(Dim::size).collect::<Option<_>>().with_context(too_large)?;
        // Zeros are left out, so that no product of some of the sizes can overflow either.
        let bound = shape.iter().try_fold(dtype.size(), |bytes, &size: &usize| bytes.checked_mul(size.max(1)));
        bound.filter(|&bytes| bytes < 1 << 46).with_context(too_large)?;
        Ok(Self { bytes: shape.iter().product::<usize>() * dtype.size(), dims, shape })
    }

    fn of(view: TensorView) -> Result<Self> {
        Self::new(view.dtype, view.shape.iter().map(|&size| size.into()).collect())
    }
}

#[derive(Default)]
struct Values {
    sizes: Vec<Size>,
    slots: Vec<Buffer>,
    caches: Vec<Cache>,
}

impl Values {
    fn view<'a>(&'a self, run: &Run<'a>, value: usize) -> TensorView<'a> {
        let size = &self.sizes[value];
        let bytes = match run.plan.places[value] {
            Place::Input(input) => run.inputs[input].bytes,
            Place::Slot(slot) => &self.slots[slot].bytes()[..size.bytes],
            Place::Cache(cache) => self.caches[cache].buffer.bytes(),
            Place::Constant(step) => match &run.program.steps[step].op {
                Op::Constant(tensor) => tensor.bytes(),
                _ => unreachable!("the plan found a constant there"),
            },
            Place::Nowhere => unreachable!("the plan places every value that is read"),
        };
        TensorView { dtype: run.program.types[value].dtype, shape: &size.shape, bytes }
    }

    /// The memory that a step writes a value to.
    fn buffer(&mut self, place: Place) -> Option<&mut Buffer> {
        match place {
            Place::Slot(slot) => Some(&mut self.slots[slot]),
            Place::Cache(cache) => Some(&mut self.caches[cache].buffer),
            _ => None,
        }
    }

    /// Sizes a value and makes room for it.
    fn set_size(&mut self, run: &Run, value: usize, size: Size, is_view: bool) -> Result<()> {
        if let (Place::Slot(slot), false) = (run.plan.places[value], is_view) {
            let failure = || format!("no memory for a tensor of shape {}", show_shape(&size.shape));
            self.slots[slot].reserve(size.bytes).with_context(failure)?;
        }
        self.sizes[value] = size;
        Ok(())
    }

    fn infer(&mut self, run: &Run, step: &Step) -> Result<()> {
        let shapes = match &step.op {
            Op::Input(_) | Op::Constant(_) => return Ok(()),
            op if op.sizes_itself() => return Ok(()),
            Op::Sizes(_) => run.program.types[step.results.start].shape.clone().into_iter().collect(),
            op => {
                let mut elements: [SmallVec<[Dim; 8]>; 3] = Default::default();
                for position in op.size_operands() {
                    let view = self.view(run, step.operands[position].context("an operand is missing")?);
                    elements[position] = with_element!(view.dtype, |T| {
                        bytemuck::cast_slice::<u8, T>(view.bytes).iter().map(|x| Dim::Fixed(x.to_i64())).collect()
                    });
                }
                let known = step.operands.iter().enumerate().map(|(position, operand)| {
                    let elements = elements.get(position).map(|elements| &elements[..]);
                    operand.map(|value| Known { shape: &self.sizes[value].dims, elements })
                });
                infer::shapes(op, &known.collect::<SmallVec<[_; INLINE]>>())?.context("its rank is unknown")?
            }
        };
        for (value, shape) in step.results.clone().zip(shapes) {
            self.set_size(run, value, Size::new(run.program.types[value].dtype, shape)?, step.op == Op::Reshape)?;
        }
        Ok(())
    }
}

struct Arena {
    values: Values,
    /// Room that a kernel's threads share for the length of a step.
    staging: Buffer,
    /// The plan whose sizes the last call left, if they are complete.
    sized_for: Option<Arc<Plan>>,
    /// By step and body.
    nested: HashMap<(usize, usize), Arena>,
    packer: Packer,
    /// Whether this call packs its tokens, once that is decided.
    packs: Option<bool>,
    /// A step's operands that had to be packed or made whole, by position.
    rooms: Vec<Buffer>,
}

impl Arena {
    fn new(program: &Program) -> Self {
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

    fn run(&mut self, run: &Run, mut times: Option<&mut [Measured]>) -> Result<()> {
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
        let input_steps = program.steps.iter().filter(|step| matches!(step.op, Op::Input(_)));
        for (step, &input) in input_steps.zip(run.inputs) {
            if !sized || self.values.sizes[step.results.start].shape[..] != *input.shape {
                (self.values.sizes[step.results.start], sized) = (Size::of(input)?, false);
            }
        }
        self.values.slots.resize_with(self.values.slots.len().max(plan.slots), Buffer::default);
        self.values.caches.resize_with(plan.caches, Cache::default);
        for &index in &plan.steps {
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
            Op::Input(_) | Op::Constant(_) | Op::Reshape => return Ok(()),
            _ if step.op.sizes_itself() => return self.self_sizing_step(run, index),
            _ => {}
        }
        let (view, whole) = (|value| self.values.view(run, value), &self.values.sizes[step.results.start].shape);
        if let (None, Some(Role { packed: Some(axis), .. })) = (self.packs, &step.role) {
            let steps = run.plan.steps.iter().map(|&index| &run.program.steps[index]);
            let steps = steps.filter_map(|step| Some((&step.op, step.role.as_ref()?, &step.operands[..])));
            let outputs = run.plan.outputs.iter().filter_map(|&value| run.program.packed[value]);
            self.packs = Some(self.packer.choose(steps, outputs, run.program.padding, view, [whole[0], whole[*axis]]));
        }
        let role = step.role.as_ref().filter(|_| self.packs == Some(true));
        let operand = |position: usize| view(step.operands[position].expect("its role needs it"));
        let shapes = role.map(|role| self.packer.prepare(role, operand, whole, &mut self.rooms)).transpose()?;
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
            let mut operands: SmallVec<[_; INLINE]> =
                step.operands.iter().map(|operand| operand.map(|value| self.values.view(run, value))).collect();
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
            let call = Call {
                capacity: &capacity,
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
