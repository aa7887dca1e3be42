//! Pooling.

use super::{Call, Output, window::Image};
use bytemuck::{cast_slice, cast_slice_mut};
use qfuse_ir::window::{Pooling, Window};
use qfuse_ir::{DType, Element};
use qfuse_simd::dispatch;

impl Image<'_> {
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
