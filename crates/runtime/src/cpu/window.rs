//! Walks a window over images with their channels last: the patches that a convolution multiplies, and pooling.

use super::{Call, Output, rows_of};
use bytemuck::{cast_slice, cast_slice_mut};
use qfuse_ir::window::{Pooling, Window};
use qfuse_ir::{DType, Element, TensorView};
use qfuse_simd::dispatch;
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

    /// The image, line and column of each of some pixels of the result.
    #[inline(always)]
    fn places(&self, rows: Range<usize>) -> impl Iterator<Item = [usize; 3]> + use<> {
        let [height, width] = self.positions;
        let first = [rows.start / width / height, rows.start / width % height, rows.start % width];
        let next = move |&[image, y, x]: &[usize; 3]| match (x + 1 < width, y + 1 < height) {
            (true, _) => Some([image, y, x + 1]),
            (_, true) => Some([image, y + 1, 0]),
            _ => Some([image + 1, 0, 0]),
        };
        std::iter::successors(Some(first), next).take(rows.len())
    }

    /// The first byte under the window, if all of it lies in the image and each of its lines is one stretch.
    #[inline(always)]
    fn corner(&self, [image, y, x]: [usize; 3]) -> Option<usize> {
        let ([down, across], [height, width]) = (self.window.0, self.size);
        down.tap(y, down.size - 1, height)
            .and(across.tap(x, across.size - 1, width))
            .filter(|_| across.dilation == 1)?;
        Some(((image * height + down.tap(y, 0, height)?) * width + across.tap(x, 0, width)?) * self.pixel_bytes)
    }

    /// Visits the pixels under the window at one place, with `None` for padding.
    #[inline(always)]
    fn taps(&self, [image, y, x]: [usize; 3], mut visit: impl FnMut(Option<&'a [u8]>)) {
        let ([down, across], [height, width]) = (self.window.0, self.size);
        for line in 0..down.size {
            for column in 0..across.size {
                let pixel = down.tap(y, line, height).zip(across.tap(x, column, width));
                let start = pixel.map(|(line, column)| ((image * height + line) * width + column) * self.pixel_bytes);
                visit(start.map(|start| &self.bytes[start..][..self.pixel_bytes]));
            }
        }
    }

    /// Copies these `bytes` of each pixel under the window into a patch for each of `rows`, `stride` bytes apart.
    /// Padding is filled with the byte that `nothing` gives for a row.
    pub fn patches(
        &self,
        rows: Range<usize>,
        bytes: Range<usize>,
        nothing: impl Fn(usize) -> u8,
        out: &mut [u8],
        stride: usize,
    ) {
        for ((row, place), mut patch) in rows.clone().zip(self.places(rows)).zip(out.chunks_exact_mut(stride.max(1))) {
            if let Some(corner) = self.corner(place).filter(|_| bytes.len() == self.pixel_bytes) {
                let [down, across] = self.window.0;
                let (length, pitch) = (across.size * self.pixel_bytes, down.dilation * self.size[1] * self.pixel_bytes);
                for line in 0..down.size {
                    patch[line * length..][..length].copy_from_slice(&self.bytes[corner + line * pitch..][..length]);
                }
                continue;
            }
            self.taps(place, |pixel| {
                let target = patch.split_off_mut(..bytes.len()).expect("a patch has room for every tap");
                match pixel {
                    Some(pixel) => target.copy_from_slice(&pixel[bytes.clone()]),
                    None => target.fill(nothing(row)),
                }
            });
        }
    }

    #[inline(always)]
    fn maximum<T: Element + PartialOrd>(&self, place: [usize; 3], out: &mut [u8]) {
        let out: &mut [T] = cast_slice_mut(out);
        out.fill(T::from_f32(f32::NEG_INFINITY));
        self.taps(
            place,
            #[inline(always)]
            |pixel| {
                for (largest, &value) in out.iter_mut().zip(pixel.map_or(&[][..], cast_slice::<u8, T>)) {
                    #[allow(clippy::eq_op)]
                    let wins = (value > *largest) | (value != value);
                    *largest = if wins { value } else { *largest };
                }
            },
        );
    }

    #[inline(always)]
    fn mean(&self, place: [usize; 3], counts_padding: bool, out: &mut [f32]) {
        let mut count = 0;
        out.fill(0.0);
        self.taps(
            place,
            #[inline(always)]
            |pixel| {
                count += usize::from(counts_padding || pixel.is_some());
                out.iter_mut().zip(pixel.map_or(&[][..], cast_slice::<u8, f32>)).for_each(|(sum, value)| *sum += value);
            },
        );
        out.iter_mut().for_each(|sum| *sum /= count as f32);
    }
}

pub(super) fn pool(call: &Call, window: Window, pooling: Pooling, out: &mut Output) {
    let (image, dtype, out) = (Image::new(call.operand(0), window, out.shape), out.dtype, out.data());
    call.team.stretches(out, image.pixel_bytes, out.len() * window.taps() / 16, |rows, out, _| {
        dispatch!(
            call.isa,
            |_simd| for (place, out) in image.places(rows).zip(out.chunks_exact_mut(image.pixel_bytes)) {
                match (pooling, dtype) {
                    (Pooling::Max, DType::U8) => image.maximum::<u8>(place, out),
                    (Pooling::Max, DType::I8) => image.maximum::<i8>(place, out),
                    (Pooling::Max, _) => image.maximum::<f32>(place, out),
                    _ => image.mean(place, pooling == Pooling::PaddedMean, cast_slice_mut(out)),
                }
            }
        );
    });
}
