//! Maps the row-major positions of a shape to the elements of a broadcast, transposed or sliced operand.

use smallvec::SmallVec;
use std::ops::Range;

pub(super) type Strides = SmallVec<[isize; 5]>;

pub fn strides_of(shape: &[usize]) -> Strides {
    (0..shape.len()).map(|axis| shape[axis + 1..].iter().product::<usize>() as isize).collect()
}

pub(super) struct Strided {
    first: usize,
    /// Sizes and strides, innermost first, with neighbours merged wherever they can be. Never empty.
    axes: SmallVec<[(usize, isize); 5]>,
}

/// Consecutive positions whose elements are evenly spaced.
pub(super) struct Run {
    /// Counted from the start of the range that was asked for.
    pub positions: Range<usize>,
    pub first: usize,
    pub stride: isize,
}

impl Strided {
    pub fn new(first: usize, axes: impl DoubleEndedIterator<Item = (usize, isize)>) -> Self {
        let mut merged: SmallVec<[(usize, isize); 5]> = SmallVec::new();
        for (size, stride) in axes.rev().filter(|(size, _)| *size != 1) {
            match merged.last_mut() {
                Some((inner, step)) if *step * *inner as isize == stride => *inner *= size,
                _ => merged.push((size, stride)),
            }
        }
        if merged.is_empty() {
            merged.push((1, 0));
        }
        Self { first, axes: merged }
    }

    /// An operand with this `shape` and these `strides`, broadcast to `target`.
    pub fn spread(first: usize, shape: &[usize], strides: &[isize], target: &[usize]) -> Self {
        let stride = |axis: usize| match (axis + shape.len()).checked_sub(target.len()) {
            Some(own) if shape[own] != 1 => strides[own],
            _ => 0,
        };
        Self::new(first, target.iter().enumerate().map(|(axis, &size)| (size, stride(axis))))
    }

    pub fn broadcast(shape: &[usize], target: &[usize]) -> Self {
        Self::spread(0, shape, &strides_of(shape), target)
    }

    /// The element at a position.
    #[inline]
    pub fn at(&self, mut position: usize) -> usize {
        let mut element = self.first as isize;
        for &(size, stride) in &self.axes[..self.axes.len() - 1] {
            element += (position % size) as isize * stride;
            position /= size;
        }
        (element + position as isize * self.axes[self.axes.len() - 1].1) as usize
    }

    /// The elements from the position `first` on, as many as `out` takes.
    #[inline]
    pub fn gather<T: Copy, U: Copy>(&self, source: &[T], first: usize, out: &mut [U], convert: impl Fn(T) -> U) {
        self.runs(first..first + out.len(), |Run { positions, first, stride }| {
            let out = &mut out[positions];
            match stride {
                0 => out.fill(convert(source[first])),
                1 => source[first..][..out.len()].iter().zip(out).for_each(|(&value, out)| *out = convert(value)),
                _ => (0..out.len())
                    .for_each(|index| out[index] = convert(source[first.wrapping_add_signed(index as isize * stride)])),
            }
        });
    }

    #[inline]
    pub fn runs(&self, range: Range<usize>, mut visit: impl FnMut(Run)) {
        let (size, stride) = self.axes[0];
        let (lines, line_stride) = self.axes.get(1).copied().unwrap_or((1, 0));
        let mut position = range.start;
        // Runs can be short, so only the first of each plane costs divisions.
        while position < range.end {
            let (line, mut skipped) = (position / size, position % size);
            let mut start = self.at(line * size) as isize;
            for _ in line % lines..lines {
                let (end, first) = (range.end.min(position + size - skipped), start + skipped as isize * stride);
                visit(Run { positions: position - range.start..end - range.start, first: first as usize, stride });
                (position, skipped, start) = (end, 0, start.wrapping_add(line_stride));
                if end == range.end {
                    break;
                }
            }
        }
    }
}
