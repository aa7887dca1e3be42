//! Element-wise chains and reductions, a cache-sized block at a time.

use super::strided::Strided;
use super::{Call, Output, integer_at};
use anyhow::{Result, ensure};
use bytemuck::cast_slice;
use qfuse_ir::{Binary, DType, Element, Op, Reduction, Step, TensorView, Unary, with_element};
use qfuse_kernels::elementwise::{self, Domain, fold_of};
use smallvec::SmallVec;
use std::ops::Range;

const BLOCK: usize = 1024;

/// Calls `$function` with the type that arithmetic on `$dtype` is done in.
macro_rules! in_domain {
    ($dtype:expr, $function:ident($($argument:expr),*)) => {
        match $dtype {
            DType::F64 => $function::<f64>($($argument),*),
            dtype if dtype.is_float() => $function::<f32>($($argument),*),
            _ => $function::<i64>($($argument),*),
        }
    };
}

/// Runs `steps` on the call's operands, read as `dtype`.
pub(super) fn chain(call: &Call, steps: &[Step], dtype: DType, out: &mut Output) {
    in_domain!(dtype, chain_in(call, steps, call.operands, out));
}

pub(super) fn binary(call: &Call, op: Binary, out: &mut Output) -> Result<()> {
    let right = call.operand(1);
    if op == Binary::Div && !right.dtype.is_float() {
        let mut divisors = (0..right.shape.iter().product()).map(|index| integer_at(right, index));
        ensure!(divisors.all(|divisor| divisor != 0), "it divides an integer by zero");
    }
    chain(call, &[Step::Binary(op)], right.dtype, out);
    Ok(())
}

pub(super) fn quantize(call: &Call, out: &mut Output) {
    let (low, high) = out.dtype.code_range().expect("the verifier allows only types with a range");
    let limit = |limit| Some(TensorView { dtype: DType::F32, shape: &[], bytes: bytemuck::bytes_of(limit) });
    let mut steps: SmallVec<[Step; 5]> = [Step::Binary(Binary::Div)].into_iter().collect();
    steps.extend(out.dtype.is_integer().then_some(Step::Unary(Unary::Round)));
    steps.extend(call.operands[2].map(|_| Step::Binary(Binary::Add)));
    steps.extend([Binary::Max, Binary::Min].map(Step::Binary));
    chain_in::<f32>(
        call,
        &steps,
        &[call.operands[0], call.operands[1], call.operands[2], limit(&low), limit(&high)],
        out,
    );
}

pub(super) fn dequantize(call: &Call, out: &mut Output) {
    let steps = [Step::Binary(Binary::Sub), Step::Binary(Binary::Mul)];
    let operands = [0, 2, 1].map(|index| call.operands[index]);
    chain_in::<f32>(call, &steps[usize::from(call.operands[2].is_none())..], &operands, out);
}

fn chain_in<D: Domain>(call: &Call, steps: &[Step], operands: &[Option<TensorView>], out: &mut Output) {
    let (isa, dtype, count) = (call.isa, out.dtype, out.shape.iter().product::<usize>());
    let operands: SmallVec<[_; Op::CHAIN_OPERANDS]> =
        operands.iter().flatten().map(|view| (view, Strided::broadcast(view.shape, out.shape))).collect();
    call.team.stretches(out.data(), dtype.size(), count * (1 + steps.len()) / 8, |range, out, local| {
        let (value, others) = local.block.take::<D>(4 * BLOCK).split_at_mut(BLOCK);
        let (saved, others) = others.split_at_mut(BLOCK);
        let (left, right) = others.split_at_mut(BLOCK);
        for (start, out) in range.step_by(BLOCK).zip(out.chunks_mut(BLOCK * dtype.size())) {
            let length = out.len() / dtype.size();
            let (mut value, mut left, right) = (&mut value[..length], &mut left[..length], &mut right[..length]);
            let (mut saved, mut operands) = (&mut saved[..length], operands.iter());
            let mut load = |block: &mut [D]| {
                let (view, strided) = operands.next().expect("the verifier counted the operands");
                strided.runs(start..start + length, |run| {
                    let bytes = &view.bytes[run.first * view.dtype.size()..];
                    D::load(isa, view.dtype, bytes, run.stride as usize, &mut block[run.positions]);
                });
            };
            load(value);
            for step in steps {
                [&mut *left, right].into_iter().take(step.operands()).for_each(&mut load);
                match *step {
                    Step::Unary(op) => D::unary(isa, op, value),
                    Step::Binary(op) => D::binary(isa, op, value, left),
                    Step::Reversed(op) => {
                        std::mem::swap(&mut value, &mut left);
                        D::binary(isa, op, value, left);
                    }
                    Step::Save => (saved, value, left) = (value, left, saved),
                    Step::Combine(op) => {
                        std::mem::swap(&mut value, &mut saved);
                        D::binary(isa, op, value, saved);
                    }
                    Step::Select => D::select(isa, value, left, right),
                }
            }
            D::store(isa, value, dtype, out);
        }
    });
}

pub(super) fn reduce(call: &Call, reduction: Reduction, axes: Range<usize>, out: &mut Output) {
    in_domain!(out.dtype, reduce_in(call, reduction, axes, out));
}

fn reduce_in<D: Domain>(call: &Call, reduction: Reduction, axes: Range<usize>, out: &mut Output) {
    let (isa, x) = (call.isa, call.operand(0));
    let (size, depth) = (x.dtype.size(), x.shape[axes.clone()].iter().product::<usize>());
    let inner: usize = x.shape[axes.end..].iter().product();
    let (op, mut neutral) = fold_of::<D>(reduction);
    // The extremes of i64 would wrap when they are stored as the result of an empty axis.
    if matches!(op, Binary::Max | Binary::Min) && !x.dtype.is_float() {
        let lowest = if x.dtype == DType::Bool { 0.0 } else { f64::NEG_INFINITY };
        let end = if op == Binary::Max { lowest } else { f64::INFINITY };
        neutral = D::from_i64(with_element!(x.dtype, |T| T::from_f64(end).to_i64()));
    }
    call.team.stretches(out.data(), size, x.bytes.len() / 16, |range, out, local| {
        let (totals, block) = local.block.take::<D>(2 * BLOCK).split_at_mut(BLOCK);
        let mut position = range.start;
        while position < range.end {
            let length = BLOCK.min(range.end - position).min(inner - position % inner);
            let first = position / inner * depth * inner + position % inner;
            let mut fold_in = |totals: &mut [D], start: usize| {
                let block = &mut block[..totals.len()];
                D::load(isa, x.dtype, &x.bytes[start * size..], 1, block);
                D::binary(isa, op, totals, block);
            };
            if inner > 1 || depth == 0 {
                totals[..length].fill(neutral);
                (0..depth).for_each(|step| fold_in(&mut totals[..length], first + step * inner));
            } else if x.dtype == DType::F32 && op == Binary::Add {
                totals[0] = D::from_f32(elementwise::sum(isa, &cast_slice(x.bytes)[first..first + depth]));
            } else {
                // Along the last axis: fold blocks together, and then each half of the block onto the other.
                let mut width = depth.min(BLOCK);
                totals[..width].fill(neutral);
                (0..depth)
                    .step_by(BLOCK)
                    .for_each(|step| fold_in(&mut totals[..BLOCK.min(depth - step)], first + step));
                while width > 1 {
                    let (low, high) = totals[..width].split_at_mut(width.div_ceil(2));
                    D::binary(isa, op, &mut low[..high.len()], high);
                    width = low.len();
                }
            }
            if reduction == Reduction::Mean {
                block[..length].fill(D::from_i64(depth as i64));
                D::binary(isa, Binary::Div, &mut totals[..length], block);
            }
            D::store(isa, &totals[..length], x.dtype, &mut out[(position - range.start) * size..]);
            position += length;
        }
    });
}
