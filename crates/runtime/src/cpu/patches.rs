//! The left operand of a convolution: the patch under the window at each pixel of the result.
//!
//! Neighbouring patches overlap. So a task copies only the lines under the window, with their padding, and the GEMM
//! finds each patch in these as one run in each line.

use super::window::Image;
use qfuse_kernels::{Buffer, gemm::Folding};
use std::ops::Range;

/// Shorter lines of the result make tiles with too few sums to keep the processor busy.
const SHORTEST_LINE: usize = 6;
/// A run up to this long is copied with some bytes after it, which costs less than a call that copies just the run.
const SHORT_RUN: usize = 32;

/// Rows as bytes.
pub(super) struct Rows<B> {
    pub bytes: B,
    pub stride: usize,
    pub folding: Option<Folding>,
}

impl Image<'_> {
    /// The length of the result's lines, if patches are found in lines. A task's rows must then be whole lines or
    /// a part of one.
    pub fn line(&self) -> Option<usize> {
        let (across, width) = (self.window.0[1], self.positions[1]);
        (across.dilation == 1 && across.stride <= across.size && width >= SHORTEST_LINE).then_some(width)
    }

    /// The patches of `rows`, made of these `bytes` of each pixel. Padding is the byte that `nothing` gives for a row.
    /// Unless they are folded, each is readable up to a multiple of four bytes.
    pub fn patches<'b>(
        &self,
        rows: Range<usize>,
        bytes: Range<usize>,
        nothing: impl Fn(usize) -> u8,
        may_fold: bool,
        room: &'b mut Buffer,
    ) -> Rows<&'b mut [u8]> {
        let stride = (self.window.taps() * bytes.len()).next_multiple_of(4);
        let Some(line) = self.line().filter(|_| stride > 0) else {
            let out = room.take(rows.len() * stride);
            self.copy_taps(rows, bytes, nothing, out.chunks_exact_mut(stride.max(1)));
            return Rows { bytes: out, stride, folding: None };
        };
        let ([down, across], line_rows) = (self.window.0, line.min(rows.len()));
        let (run, step) = (across.size * bytes.len(), across.stride * bytes.len());
        let run_stride = ((line_rows - 1) * step + run).next_multiple_of(64);
        let folding = Folding { line_rows, line_stride: down.size * run_stride, runs: down.size, run_stride };
        let (length, folds) = (rows.len() / line_rows * folding.line_stride, may_fold && run.is_multiple_of(4));
        let room = room.take(if folds { length } else { length + rows.len() * stride + 2 * SHORT_RUN });
        self.copy_lines(rows, bytes, nothing, folding, &mut room[..length]);
        if folds {
            return Rows { bytes: room, stride: step, folding: Some(folding) };
        }
        let (lines, out) = room.split_at_mut(length + SHORT_RUN);
        for (index, first) in (0..length).step_by(folding.line_stride).enumerate() {
            unfold(&lines[first..], folding, [step, run, stride], &mut out[index * line_rows * stride..]);
        }
        Rows { bytes: out, stride, folding: None }
    }

    fn copy_lines(
        &self,
        rows: Range<usize>,
        bytes: Range<usize>,
        nothing: impl Fn(usize) -> u8,
        folding: Folding,
        out: &mut [u8],
    ) {
        let ([down, across], [height, width], pixel) = (self.window.0, self.size, bytes.len());
        let pixels = (folding.line_rows - 1) * across.stride + across.size;
        for (row, out) in rows.step_by(folding.line_rows).zip(out.chunks_exact_mut(folding.line_stride)) {
            let [image, y, x] = self.places(row..row + 1).next().expect("a row has a place");
            let before = across.pads[0].saturating_sub(x * across.stride).min(pixels);
            let first = (x * across.stride).saturating_sub(across.pads[0]).min(width);
            let inside = (width - first).min(pixels - before);
            for (tap, out) in out.chunks_exact_mut(folding.run_stride).enumerate() {
                let Some(line) = down.tap(y, tap, height) else {
                    out.fill(nothing(row));
                    continue;
                };
                let source = &self.bytes[((image * height + line) * width + first) * self.pixel_bytes..];
                out[..before * pixel].fill(nothing(row));
                let (target, after) = out[before * pixel..].split_at_mut(inside * pixel);
                if pixel == self.pixel_bytes {
                    target.copy_from_slice(&source[..target.len()]);
                } else {
                    for (target, source) in target.chunks_exact_mut(pixel).zip(source.chunks_exact(self.pixel_bytes)) {
                        target.copy_from_slice(&source[bytes.clone()]);
                    }
                }
                after.fill(nothing(row));
            }
        }
    }

    fn copy_taps<'b>(
        &self,
        rows: Range<usize>,
        bytes: Range<usize>,
        nothing: impl Fn(usize) -> u8,
        patches: impl Iterator<Item = &'b mut [u8]>,
    ) {
        for ((row, place), mut patch) in rows.clone().zip(self.places(rows)).zip(patches) {
            self.taps(place, |pixel| {
                let target = patch.split_off_mut(..bytes.len()).expect("a patch has room for every tap");
                match pixel {
                    Some(pixel) => target.copy_from_slice(&pixel[bytes.clone()]),
                    None => target.fill(nothing(row)),
                }
            });
        }
    }
}

/// Makes plain rows, `stride` apart, of one line of rows that are `step` apart. Both sides have [`SHORT_RUN`] to spare.
fn unfold(line: &[u8], folding: Folding, sizes: [usize; 3], out: &mut [u8]) {
    #[inline(always)]
    fn copy_runs(line: &[u8], folding: Folding, [step, run, stride]: [usize; 3], out: &mut [u8], length: usize) {
        for row in 0..folding.line_rows {
            for tap in 0..folding.runs {
                let (from, to) = (row * step + tap * folding.run_stride, row * stride + tap * run);
                out[to..to + length].copy_from_slice(&line[from..from + length]);
            }
        }
    }
    match sizes[1] {
        ..=SHORT_RUN => copy_runs(line, folding, sizes, out, SHORT_RUN),
        run => copy_runs(line, folding, sizes, out, run),
    }
}
