//! Operators that only move elements.

use super::strided::{Strided, strides_of};
use super::{Call, Output, integer_at};
use anyhow::{Result, bail};
use bytemuck::{Pod, cast_slice, cast_slice_mut};
use qfuse_ir::infer::slice_bounds;
use qfuse_ir::{Dim, TensorView};

pub(crate) const BYTES_PER_CYCLE: usize = 16;

fn copy_as<T: Pod>(source: &[u8], from: &Strided, first: usize, out: &mut [u8]) {
    from.gather::<T, T>(cast_slice(source), first, cast_slice_mut(out), |value| value);
}

fn copy(call: &Call, from: &Strided, out: &mut Output) {
    let (source, size, out) = (call.operand(0).bytes, out.dtype.size(), out.data());
    call.team.stretches(out, size, out.len() / BYTES_PER_CYCLE, |range, out, _| match size {
        1 => copy_as::<u8>(source, from, range.start, out),
        2 => copy_as::<u16>(source, from, range.start, out),
        4 => copy_as::<u32>(source, from, range.start, out),
        _ => copy_as::<u64>(source, from, range.start, out),
    });
}

pub(super) fn expand(call: &Call, out: &mut Output) {
    copy(call, &Strided::broadcast(call.operand(0).shape, out.shape), out);
}

pub(super) fn transpose(call: &Call, order: &[usize], out: &mut Output) {
    let shape = call.operand(0).shape;
    let strides = strides_of(shape);
    copy(call, &Strided::new(0, order.iter().map(|&axis| (shape[axis], strides[axis]))), out);
}

pub(super) fn slice(call: &Call, axis: usize, step: i64, out: &mut Output) {
    let shape = call.operand(0).shape;
    let [start, end] = [1, 2].map(|index| Dim::Fixed(integer_at(call.operand(index), 0)));
    let first =
        slice_bounds(&shape[axis].into(), &start, &end, step).0.size().expect("fixed bounds give a fixed start");
    let mut strides = strides_of(shape);
    let first = first * strides[axis] as usize;
    strides[axis] = strides[axis].wrapping_mul(step as isize);
    copy(call, &Strided::new(first, out.shape.iter().copied().zip(strides)), out);
}

pub(super) fn concat(call: &Call, axis: usize, out: &mut Output) {
    let (size, outer_item) = (out.dtype.size(), out.shape[axis..].iter().product::<usize>());
    let out = out.data();
    call.team.stretches(out, outer_item * size, out.len() / BYTES_PER_CYCLE, |outer, mut out, _| {
        for outer in outer {
            for part in call.operands.iter().flatten() {
                let length = part.shape[axis..].iter().product::<usize>() * size;
                let (target, rest) = out.split_at_mut(length);
                target.copy_from_slice(&part.bytes[outer * length..][..length]);
                out = rest;
            }
        }
    });
}

/// Indices into an axis, all of which are in range.
#[derive(Clone, Copy)]
pub(crate) struct Indices<'a> {
    view: TensorView<'a>,
    size: i64,
}

impl<'a> Indices<'a> {
    pub fn checked(view: TensorView<'a>, size: usize) -> Result<Self> {
        let (indices, size) = (Self { view, size: size as i64 }, size as i64);
        for position in 0..indices.count() {
            let index = integer_at(view, position);
            if !(-size..size).contains(&index) {
                bail!("index {index}, at position {position}, is outside a table of {size} entries");
            }
        }
        Ok(indices)
    }

    pub fn count(&self) -> usize {
        self.view.bytes.len() / self.view.dtype.size()
    }

    pub fn at(&self, position: usize) -> usize {
        let index = integer_at(self.view, position);
        (if index < 0 { index + self.size } else { index }) as usize
    }
}

pub(super) fn gather(call: &Call, axis: usize, out: &mut Output) -> Result<()> {
    let table = call.operand(0);
    let indices = Indices::checked(call.operand(1), table.shape[axis])?;
    let (count, item) = (indices.count(), table.shape[axis + 1..].iter().product::<usize>() * out.dtype.size());
    let out = out.data();
    call.team.stretches(out, item, out.len() / BYTES_PER_CYCLE, |items, out, _| {
        for (position, out) in items.zip(out.chunks_exact_mut(item)) {
            let entry = position / count * table.shape[axis] + indices.at(position % count);
            out.copy_from_slice(&table.bytes[entry * item..][..item]);
        }
    });
    Ok(())
}
