//! Exact products of bytes from an instruction that saturates, as AVX2's does.
//!
//! It adds two products in 16 bits, which is safe if its two signed bytes add up to at most 128 either way. Nearly all
//! neighbouring codes do, once their zero point is taken off. So the rows become the signed operand, cut down to that
//! bound, and the weights move up by 128 to be the unsigned one. The little that was cut off is multiplied apart.

use super::panel::{BOUNDED, Panel, Seeds};
use super::{Cell, Folding, Layout};
use crate::{Buffer, Matrix};
use bytemuck::cast_slice_mut;
use qfuse_simd::{Simd, Vector, outline, sweep};
use std::{cell, slice};

/// Turns signed weights into unsigned ones that are 128 higher.
pub(super) const RAISE: u32 = 0x8080_8080;
/// A row's middle stays this far from either end, so that two codes of 0, as after a ReLU, are within the bound.
const MARGIN: i32 = 64;
/// Below these, preparing the rows costs more than it saves.
const FEWEST_ROWS: usize = 2;
const FEWEST_COLUMNS: usize = 48;
/// The same where more than one cell in this many has an excess.
const CELLS_PER_EXCESS: usize = 4;
/// The list of excesses is read in this many places at once, since neighbours in it mostly add to the same sums.
const STREAMS: usize = 4;
const MARKS_AT_ONCE: usize = 64;

/// What was cut off one cell, or a part of it that is within the bound.
#[derive(Clone, Copy, Default)]
struct Excess {
    row: u32,
    step: u32,
    cell: u32,
}

/// A left operand in this form.
#[derive(Default)]
pub(super) struct Bounded {
    cells: Buffer,
    steps: usize,
    /// For each row, what takes the 128 off the weights again.
    starts: Vec<i32>,
    /// What is left of each row's zero point.
    zeros: Vec<i32>,
    excesses: Vec<Excess>,
    /// Marks of the pairs that were cut, and then the sums that a panel starts from.
    room: Buffer,
}

thread_local! {
    static SPARE: cell::Cell<Option<Box<Bounded>>> = const { cell::Cell::new(None) };
}

/// Two values as signed bytes.
#[inline(always)]
fn joined([first, second]: [i16; 2]) -> u16 {
    first as u16 & 0xff | (second as u16) << 8
}

#[inline(always)]
fn centred(pair: [u8; 2], middle: i16) -> [i16; 2] {
    let both = u16::from_le_bytes(pair);
    [(both & 0xff) as i16 - middle, (both >> 8) as i16 - middle]
}

/// Takes `middle` off some pairs of codes, and marks those that are then not within the bound.
#[inline(always)]
fn centre(pairs: &[[u8; 2]], middle: i16, out: &mut [u16], marks: &mut [u8]) {
    for ((&pair, out), mark) in pairs.iter().zip(out).zip(marks) {
        let values @ [first, second] = centred(pair, middle);
        let is_outside = (((first + 128) | (second + 128)) as u16 > 255) | ((first + second).abs() > 128);
        (*out, *mark) = (joined(values), is_outside.into());
    }
}

/// Takes as much off two values as the bound allows, and gives that.
#[inline(always)]
fn take([first, second]: &mut [i16; 2]) -> u16 {
    let low = (*first).clamp(-128, 127);
    let high = (*second).clamp(-128, 127).max(-128 - low).min(128 - low);
    (*first, *second) = (*first - low, *second - high);
    joined([low, high])
}

/// Cuts the marked pairs of `out` down to the bound. `first` counts the pairs of the row before them.
/// Gives the sum of what it cut off.
#[inline(never)]
fn cut(
    (pairs, middle): (&[[u8; 2]], i16),
    marks: &[u64],
    out: &mut [u16],
    [row, first]: [usize; 2],
    excesses: &mut Vec<Excess>,
) -> i32 {
    let mut total = 0i32;
    for (start, words) in (0..).step_by(MARKS_AT_ONCE).zip(marks.as_chunks::<{ MARKS_AT_ONCE / 8 }>().0) {
        // Bit 8i + j is for byte i of word j.
        let mut marks = words.iter().rev().fold(0, |marks, word| marks << 1 | word.to_le());
        while marks != 0 {
            let bit = marks.trailing_zeros() as usize;
            let index = start + bit % 8 * 8 + bit / 8;
            let mut values = centred(pairs[index], middle);
            out[index] = take(&mut values);
            total = total.wrapping_add((values[0] + values[1]).into());
            while values != [0; 2] {
                let cell = u32::from(take(&mut values)) << (16 * ((first + index) % 2));
                excesses.push(Excess { row: row as u32, step: ((first + index) / 2) as u32, cell });
            }
            marks &= marks - 1;
        }
    }
    total
}

impl Bounded {
    /// The rows in this form, if the processor and the product gain by it.
    #[inline(always)]
    pub fn new<S: Simd>(
        simd: S,
        left: (Matrix<u8>, Folding),
        zeros: Option<&[i32]>,
        Layout { cell, depth, .. }: Layout,
        columns: usize,
    ) -> Option<Box<Self>> {
        if const { S::PREFERS_BOUNDED } {
            let pays = left.0.rows >= FEWEST_ROWS && columns >= FEWEST_COLUMNS;
            if pays && cell == Cell::Bytes && simd.extended().is_none() {
                let mut bounded = SPARE.take().unwrap_or_default();
                if outline!(simd, bounded.fill(simd, left, zeros, left.0.columns == depth)).is_some() {
                    return Some(bounded);
                }
                bounded.recycle();
            }
        }
        None
    }

    /// Keeps its memory for this thread's next product.
    pub fn recycle(self: Box<Self>) {
        SPARE.set(Some(self));
    }

    #[inline(always)]
    fn fill<S: Simd>(
        &mut self,
        simd: S,
        (left, folding): (Matrix<u8>, Folding),
        zeros: Option<&[i32]>,
        is_whole: bool,
    ) -> Option<()> {
        self.steps = left.columns.div_ceil(4);
        let (length, total) = (2 * (self.steps / folding.runs), left.rows * self.steps);
        (length > 0 && u32::try_from(total).is_ok()).then_some(())?;
        let marks = self.room.take::<u64>(length.next_multiple_of(MARKS_AT_ONCE) / 8);
        marks.fill(0);
        self.starts.clear();
        self.zeros.clear();
        self.excesses.clear();
        for (row, cells) in self.cells.take::<u32>(total).chunks_exact_mut(self.steps).enumerate() {
            // Only whole columns have the sums that a zero point needs.
            let zero = zeros.map_or(0, |zeros| zeros[row]);
            let (middle, mut cut_off) = (if is_whole { zero.clamp(MARGIN, 255 - MARGIN) as i16 } else { 0 }, 0i32);
            self.zeros.push(zero.wrapping_sub(middle.into()));
            let first = row / folding.line_rows * folding.line_stride + row % folding.line_rows * left.stride;
            for (run, out) in cast_slice_mut(cells).chunks_exact_mut(length).enumerate() {
                let pairs = &left.data[first + run * folding.run_stride..].as_chunks().0[..length];
                centre(pairs, middle, out, cast_slice_mut(marks));
                cut_off =
                    cut_off.wrapping_add(cut((pairs, middle), marks, out, [row, run * length], &mut self.excesses));
            }
            let mut kept = Vector::splat(simd, 0);
            sweep!(simd, cells.len(), |at| {
                Vector::splat(simd, 0).dot_bounded_bytes(0x0101_0101, at.load(cells)).int_add_into(&mut kept);
            });
            self.starts.push(cut_off.wrapping_add(kept.int_sum_across().first()).wrapping_mul(-128));
            (self.excesses.len() * CELLS_PER_EXCESS <= (row + 2) * self.steps).then_some(())?;
        }
        self.excesses.resize(self.excesses.len().next_multiple_of(STREAMS), Excess::default());
        Some(())
    }

    /// Runs a panel of these rows, whole and of up to two strips.
    #[inline(always)]
    pub fn run<S: Simd>(&mut self, simd: S, panel: &Panel) {
        assert!(panel.rows == self.starts.len() && panel.steps == self.steps);
        match panel.columns.div_ceil(S::LANES) {
            1 => self.run_strips::<S, 1>(simd, panel),
            2 => self.run_strips::<S, 2>(simd, panel),
            _ => unreachable!("no tile fits this panel"),
        }
    }

    #[inline(always)]
    fn run_strips<S: Simd, const C: usize>(&mut self, simd: S, panel: &Panel) {
        let (stride, seeds) = (C * S::LANES, self.room.take::<i32>(panel.rows * C * S::LANES));
        for (seeds, &start) in seeds.chunks_exact_mut(stride).zip(&self.starts) {
            seeds.fill(start);
        }
        let (length, right, strip_cells) = (self.excesses.len() / STREAMS, panel.right, panel.strip_cells);
        let (excesses, first) = (&self.excesses[..], seeds.as_mut_ptr());
        for index in 0..length {
            for stream in 0..STREAMS {
                let Excess { row, step, cell } = excesses[stream * length + index];
                for strip in 0..C {
                    // SAFETY: an excess lies in the rows and steps that `run` checked, and the strip is the panel's.
                    let (sums, weights) = unsafe {
                        let weights = right.add(strip * strip_cells + step as usize * S::LANES);
                        let sums = first.add(row as usize * stride + strip * S::LANES);
                        (slice::from_raw_parts_mut(sums, S::LANES), slice::from_raw_parts(weights, S::LANES))
                    };
                    Vector::load(simd, sums)
                        .dot_bounded_bytes(Vector::load(simd, weights).xor(RAISE), cell)
                        .store(sums);
                }
            }
        }
        let rest = Panel {
            left: self.cells.bytes().as_ptr(),
            left_stride: 4 * self.steps,
            folding: Folding::plain(panel.rows),
            run_steps: self.steps,
            row_zeros: self.zeros.as_ptr(),
            seeds: Seeds { first, stride },
            ..*panel
        };
        rest.by_height::<S, BOUNDED, C>(simd, 0..panel.rows);
    }
}
