//! Pooling, and the patches that make a convolution a product.

use super::Lowering;
use crate::array::{ALIGNMENT, Array};
use crate::launch::Launch;
use anyhow::Result;
use qfuse_ir::window::{Convolution, Pooling, Window};

const THREADS: usize = 256;

/// A launch over `count` items, for a window that slides over `image` to the pixels of `result`.
fn walk(count: usize, Window(slides): Window, image: &Array, result: &[usize], out: &Array) -> Launch {
    let plane = |shape: &[usize]| [if shape.len() == 4 { shape[1] } else { 1 }, shape[shape.len() - 2]];
    let ([height, width], [down, across]) = (plane(&image.shape), plane(result));
    let launch = Launch::new("window", count.div_ceil(THREADS), THREADS).pointer("image", image).pointer("out", out);
    let launch =
        launch.int("count", count).int("height", height).int("width", width).int("down", down).int("across", across);
    ["y", "x"].into_iter().zip(slides).fold(launch, |launch, (axis, slide)| {
        let fields =
            [("size", slide.size), ("stride", slide.stride), ("dilation", slide.dilation), ("pad", slide.pads[0])];
        fields.into_iter().fold(launch, |launch, (name, value)| launch.int(&format!("{name}_{axis}"), value))
    })
}

impl Lowering<'_> {
    pub(super) fn pool(&mut self, window: Window, pooling: Pooling) -> Result<()> {
        let (image, out) = (self.operand(0), self.result(0)?);
        let launch = walk(out.count(), window, &image, &out.shape, &out).int("channels", image.size(1));
        self.push(launch.define("POOLING", format_args!("{pooling:?}")));
        Ok(())
    }

    /// `[groups, positions, taps · channels of a group]`, with aligned rows. Padding has the image's zero point, of
    /// which there is one for some number of positions.
    pub(super) fn patches(
        &mut self,
        how: Convolution,
        image: &Array,
        zeros: (Option<&Array>, usize),
        result: &[usize],
    ) -> Result<Array> {
        let (positions, own) = (result[..result.len() - 1].iter().product(), image.size(1) / how.groups);
        let patches = self.padded(image.dtype, &[how.groups, positions, how.window.taps() * own])?;
        let (bytes, size) = (own * image.dtype.size(), image.dtype.size());
        let (unit, name) = [(ALIGNMENT, "uint4"), (4, "u32"), (1, "u8")]
            .into_iter()
            .find(|(unit, _)| bytes % unit == 0)
            .unwrap_or_default();
        let launch = walk(patches.count() * size / unit, how.window, image, result, &patches)
            .code(format_args!("using Unit = {name};"))
            .pointer("zeros", zeros.0)
            .int("positions_per_zero", zeros.1)
            .int("positions", positions)
            .int("groups", how.groups)
            .int("channels", image.size(1) * size / unit)
            .int("pitch", patches.strides[1] as usize * size / unit);
        self.push(launch);
        Ok(patches)
    }
}
