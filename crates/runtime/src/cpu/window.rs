//! Walks a window over images with their channels last: the patches that a convolution multiplies, and pooling.

use super::{Call, Output, rows_of};
use bytemuck::{cast_slice, cast_slice_mut};
use qfuse_ir::window::{Pooling, Window};
use qfuse_ir::{DType, Element, TensorView};
use std::ops::Range;

pub(super) struct Image<'a> {
    bytes: &'a [u8],
    window: Window,
    /// Height and width, of the image and of the result.
    size: [usize; 2],
    positions: [usize; 2],
    pixel_bytes: usize,
}

impl<'a> Image<'a> {
    pub fn new(image: TensorView<'a>, window: Window, result: &[usize]) -> Self {
        let plane = |shape: &[usize]| [if shape.len() == 4 { shape[1] } else { 1 }, shape[shape.len() - 2]];
        let pixel_bytes = rows_of(image.shape).1 * image.dtype.size();
        Self { bytes: image.bytes, window, size: plane(image.shape), positions: plane(result), pixel_bytes }
    }

    /// Visits the pixels under the window for one pixel of the result, with `None` for padding.
    /// Neighbours in the image come as one slice if `join` is set, with their number.
    #[inline]
    fn taps(&self, row: usize, join: bool, mut visit: impl FnMut(Option<&'a [u8]>, usize)) {
        let ([down, across], [height, width]) = (self.window.0, self.size);
        let (image, y, x) = (
            row / self.positions[1] / self.positions[0],
            row / self.positions[1] % self.positions[0],
            row % self.positions[1],
        );
        let is_inside = across.tap(x, 0, width).is_some() && across.tap(x, across.size - 1, width).is_some();
        let run = if join && is_inside && across.dilation == 1 { across.size } else { 1 };
        for line in (0..down.size).map(|tap| down.tap(y, tap, height)) {
            for column in (0..across.size).step_by(run).map(|tap| across.tap(x, tap, width)) {
                let pixel = line.zip(column).map(|(line, column)| (image * height + line) * width + column);
                visit(pixel.map(|pixel| &self.bytes[pixel * self.pixel_bytes..][..run * self.pixel_bytes]), run);
            }
        }
    }

    /// Copies these `bytes` of each pixel under the window into `patch`. Padding is filled with the byte `nothing`.
    #[inline]
    pub fn patch(&self, row: usize, bytes: Range<usize>, nothing: u8, mut patch: &mut [u8]) {
        self.taps(row, bytes.len() == self.pixel_bytes, |pixels, count| {
            let target = patch.split_off_mut(..count * bytes.len()).expect("a patch has room for every tap");
            match pixels {
                Some(pixels) => target.copy_from_slice(&pixels[bytes.start..][..target.len()]),
                None => target.fill(nothing),
            }
        });
    }

    fn maximum<T: Element + PartialOrd>(&self, row: usize, out: &mut [u8]) {
        let out: &mut [T] = cast_slice_mut(out);
        out.fill(T::from_f32(f32::NEG_INFINITY));
        self.taps(row, false, |pixel, _| {
            for (largest, &value) in out.iter_mut().zip(pixel.map_or(&[][..], cast_slice::<u8, T>)) {
                #[allow(clippy::eq_op)]
                let wins = (value > *largest) | (value != value);
                *largest = if wins { value } else { *largest };
            }
        });
    }

    fn mean(&self, row: usize, counts_padding: bool, out: &mut [f32]) {
        let mut count = 0;
        out.fill(0.0);
        self.taps(row, false, |pixel, _| {
            count += usize::from(counts_padding || pixel.is_some());
            out.iter_mut().zip(pixel.map_or(&[][..], cast_slice::<u8, f32>)).for_each(|(sum, value)| *sum += value);
        });
        out.iter_mut().for_each(|sum| *sum /= count as f32);
    }
}

pub(super) fn pool(call: &Call, window: Window, pooling: Pooling, out: &mut Output) {
    let (image, dtype, out) = (Image::new(call.operand(0), window, out.shape), out.dtype, out.data());
    call.team.stretches(out, image.pixel_bytes, out.len() * window.taps() / 16, |rows, out, _| {
        for (row, out) in rows.zip(out.chunks_exact_mut(image.pixel_bytes)) {
            match (pooling, dtype) {
                (Pooling::Max, DType::U8) => image.maximum::<u8>(row, out),
                (Pooling::Max, DType::I8) => image.maximum::<i8>(row, out),
                (Pooling::Max, _) => image.maximum::<f32>(row, out),
                _ => image.mean(row, pooling == Pooling::PaddedMean, cast_slice_mut(out)),
            }
        }
    });
}
