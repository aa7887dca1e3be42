//! The size and the memory of each value in one call.

use super::{INLINE, Run};
use crate::{cache::Cache, plan::Place, program::Step};
use anyhow::{Context, Result};
use qfuse_ir::infer::{self, Known};
use qfuse_ir::{DType, Dim, Element, Op, Shape, TensorView, byte_count, show_shape, with_element};
use qfuse_kernels::Buffer;
use smallvec::SmallVec;

/// A value's size in the current call.
#[derive(Clone, Default)]
pub(super) struct Size {
    dims: Shape,
    pub shape: SmallVec<[usize; 5]>,
    pub bytes: usize,
}

impl Size {
    pub fn new(dtype: DType, dims: Shape) -> Result<Self> {
        let too_large = || format!("{dtype}{} is too large", show_shape(&dims));
        let shape: SmallVec<_> = dims.iter().map(Dim::size).collect::<Option<_>>().with_context(too_large)?;
        Ok(Self { bytes: byte_count(dtype, &shape)?, dims, shape })
    }

    pub fn of(view: TensorView) -> Result<Self> {
        Self::new(view.dtype, view.shape.iter().map(|&size| size.into()).collect())
    }
}

#[derive(Default)]
pub(super) struct Values {
    pub sizes: Vec<Size>,
    pub slots: Vec<Buffer>,
    pub caches: Vec<Cache>,
}

impl Values {
    pub fn view<'a>(&'a self, run: &Run<'a>, value: usize) -> TensorView<'a> {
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
    pub fn buffer(&mut self, place: Place) -> Option<&mut Buffer> {
        match place {
            Place::Slot(slot) => Some(&mut self.slots[slot]),
            Place::Cache(cache) => Some(&mut self.caches[cache].buffer),
            _ => None,
        }
    }

    /// Sizes a value and makes room for it.
    pub fn set_size(&mut self, run: &Run, value: usize, size: Size, is_view: bool) -> Result<()> {
        if let (Place::Slot(slot), false) = (run.plan.places[value], is_view) {
            let failure = || format!("no memory for a tensor of shape {}", show_shape(&size.shape));
            self.slots[slot].reserve(size.bytes).with_context(failure)?;
        }
        self.sizes[value] = size;
        Ok(())
    }

    pub fn infer(&mut self, run: &Run, step: &Step) -> Result<()> {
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
