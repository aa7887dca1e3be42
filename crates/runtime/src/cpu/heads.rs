//! Cuts heads out of a projection, rotates them and appends them to their past, in one pass.

use super::cuts::Cuts;
use super::operand::Operand;
use super::{Call, Output};
use bytemuck::cast_slice_mut;
use qfuse_ir::fused::View;
use qfuse_kernels::{MatrixMut, memory::copy_past_caches};
use qfuse_simd::{Simd, dispatch, sweep};

/// A past of fewer bytes may well stay in cache until the next call.
const SMALLEST_STREAMED: usize = 32 << 10;

pub(super) fn heads(view: &View, call: &Call, out: &mut Output) {
    let (batch, &[total, width]) = out.shape.split_last_chunk().expect("heads have tokens and channels");
    let (new, count) = (Operand::new(call, 0, Some(view), batch), batch.iter().product::<usize>());
    let [cos, sin, past] = [1, 2, 3].map(|index| call.operands[index].map(|_| Operand::new(call, index, None, batch)));
    // A cache has its past in place already, and room for more tokens than it holds.
    let (before, capacity) = (total - new.tokens(), (call.capacity)(3));
    let mut out = MatrixMut::new(cast_slice_mut::<u8, f32>(out.data()), count, capacity.unwrap_or(total) * width);
    // A single query will read the past itself, so the copy is only for the caller.
    let streams = new.tokens() == 1 && 4 * count * before * width >= SMALLEST_STREAMED;
    let tasks = call.team.tasks_for(count * if capacity.is_some() { total - before } else { total } * width / 4);
    // A few heads do not divide evenly between threads, but their tokens do.
    let parts = if count < tasks && capacity.is_none() { call.team.threads() } else { 1 };
    let grid = (Cuts::new(count, tasks, 1), Cuts::new(total * width, parts, width.max(1)));
    call.team.blocks(&mut out, grid, |heads, columns, mut out, _| {
        for (index, head) in heads.enumerate() {
            let copied = columns.start.min(before * width)..columns.end.min(before * width);
            let (old, rows) = out.row(index).split_at_mut(copied.len());
            if let (Some(past), None) = (&past, capacity) {
                let past = &past.start(head)[copied];
                if streams { copy_past_caches(call.isa, past, old) } else { old.copy_from_slice(past) }
            }
            let (source, first) = (new.matrix(head, 0), (columns.start / width).saturating_sub(before));
            let angles = cos.as_ref().zip(sin.as_ref()).map(|(cos, sin)| [cos, sin].map(|all| all.matrix(head, 0)));
            dispatch!(call.isa, |simd| for (token, row) in (first..).zip(rows.chunks_exact_mut(width)) {
                match &angles {
                    // A single row of angles stands for all.
                    Some([cos, sin]) => rotate(
                        simd,
                        source.row(token),
                        cos.row(token.min(cos.rows - 1)),
                        sin.row(token.min(sin.rows - 1)),
                        row,
                    ),
                    None => sweep!(simd, width, |at| at.store(row, at.load(source.row(token)))),
                }
            });
        }
    });
}

/// `x·cos + (-second half, first half)·sin`
#[inline(always)]
fn rotate<S: Simd>(simd: S, x: &[f32], cos: &[f32], sin: &[f32], out: &mut [f32]) {
    let half = x.len() / 2;
    for (own, other, sign) in [(0, half, -1f32), (half, 0, 1.0)] {
        sweep!(simd, half, |at| {
            let turned = at.load(&x[other..]) * at.load(&sin[own..]) * sign;
            at.store(&mut out[own..], at.load(&x[own..]) * at.load(&cos[own..]) + turned);
        });
    }
}
