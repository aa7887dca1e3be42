//! Walks a window over images with their channels last.

use super::rows_of;
use qfuse_ir::{TensorView, window::Window};
use std::ops::Range;

pub(super) struct Image<'a> {
    pub bytes: &'a [u8],
    pub window: Window,
    /// Height and width, of the image and of the result.
    pub size: [usize; 2],
    pub positions: [usize; 2],
    pub pixel_bytes: usize,
}

impl<'a> Image<'a> {
    pub fn new(image: TensorView<'a>, window: Window, result: &[usize]) -> Self {
        let plane = |shape: &[usize]| [if shape.len() == 4 { shape[1] } else { 1 }, shape[shape.len() - 2]];
        let pixel_bytes = rows_of(image.shape).1 * image.dtype.size();
        Self { bytes: image.bytes, window, size: plane(image.shape), positions: plane(result), pixel_bytes }
    }

    /// The image, line and column of each of some pixels of the result.
    #[inline(always)]
    pub fn places(&self, rows: Range<usize>) -> impl Iterator<Item = [usize; 3]> + use<> {
        let [height, width] = self.positions;
        let first = [rows.start / width / height, rows.start / width % height, rows.start % width];
        let next = move |&[image, y, x]: &[usize; 3]| match (x + 1 < width, y + 1 < height) {
            (true, _) => Some([image, y, x + 1]),
            (_, true) => Some([image, y + 1, 0]),
            _ => Some([image + 1, 0, 0]),
        };
        std::iter::successors(Some(first), next).take(rows.len())
    }

    /// Visits the pixels under the window at one place, with `None` for padding.
    #[inline(always)]
    pub fn taps(&self, [image, y, x]: [usize; 3], mut visit: impl FnMut(Option<&'a [u8]>)) {
        let ([down, across], [height, width]) = (self.window.0, self.size);
        for line in 0..down.size {
            for column in 0..across.size {
                let pixel = down.tap(y, line, height).zip(across.tap(x, column, width));
                let start = pixel.map(|(line, column)| ((image * height + line) * width + column) * self.pixel_bytes);
                visit(start.map(|start| &self.bytes[start..][..self.pixel_bytes]));
            }
        }
    }
}
