//! The geometry of convolution and pooling. Images have their channels last: `[batch, height?, width, channels]`.

use crate::{Dim, Shape};
use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

/// No size, stride or padding of a real window comes near this.
const LARGEST: usize = 1 << 20;

/// How a window slides along one axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Slide {
    pub size: usize,
    pub stride: usize,
    pub dilation: usize,
    /// Before and after.
    pub pads: [usize; 2],
}

/// The slides along the height and the width. An image without a height has [`Slide::NONE`] for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Window(pub [Slide; 2]);

/// The weights are a matrix with a column for each output channel. Its rows run over the window's height, its width
/// and the input channels of one group, in that order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Convolution {
    pub window: Window,
    pub groups: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Pooling {
    Max,
    /// Over the pixels inside the image.
    Mean,
    /// With the padding counted as zeros.
    PaddedMean,
}

impl Slide {
    pub const NONE: Self = Self { size: 1, stride: 1, dilation: 1, pads: [0, 0] };

    pub fn check(self) -> Result<Self> {
        let steps = [self.size, self.stride, self.dilation].iter().all(|step| (1..=LARGEST).contains(step));
        ensure!(
            steps && self.pads.iter().all(|&pad| pad <= LARGEST),
            "a size, stride, dilation or padding is out of range"
        );
        Ok(self)
    }

    /// From the first tap to the last.
    pub fn extent(self) -> usize {
        (self.size - 1) * self.dilation + 1
    }

    fn positions(self, length: &Dim) -> Result<Dim> {
        let room = length + &Dim::Fixed((self.check()?.pads[0] + self.pads[1]) as i64 - self.extent() as i64);
        ensure!(room.fixed().is_none_or(|room| room >= 0), "its window is larger than the padded input");
        Ok((&room + &self.stride.into()).quotient(self.stride as i64))
    }

    /// Where a tap of the window at `position` falls, if that is inside an axis of `length`.
    #[inline]
    pub fn tap(self, position: usize, tap: usize, length: usize) -> Option<usize> {
        (position * self.stride + tap * self.dilation).checked_sub(self.pads[0]).filter(|&at| at < length)
    }
}

impl Window {
    pub fn taps(self) -> usize {
        self.0[0].size * self.0[1].size
    }

    /// The shape of the result, with the channels of the input.
    pub fn over(self, image: &[Dim]) -> Result<Shape> {
        ensure!(
            image.len() == 4 || image.len() == 3 && self.0[0] == Slide::NONE,
            "an image has one or two axes to slide along"
        );
        let mut shape = Shape::from(image);
        for (size, slide) in shape[1..image.len() - 1].iter_mut().rev().zip(self.0.iter().rev()) {
            *size = slide.positions(size)?;
        }
        Ok(shape)
    }
}

impl Convolution {
    /// Each group's output channels must be a multiple of this, unless there is only one group.
    pub const GROUP_GRAIN: usize = 16;

    pub fn over(self, image: &[Dim], weights: &[Dim]) -> Result<Shape> {
        let mut shape = self.window.over(image)?;
        let ([depth, columns], Some(channels)) = (weights, shape.last_mut()) else {
            anyhow::bail!("the weights have rank 2")
        };
        let (wanted, given) = (&*channels * &self.window.taps().into(), depth * &self.groups.into());
        ensure!(
            !wanted.differs(&given) && depth.divided_by(&self.window.taps().into()).is_some(),
            "its weights do not fit {channels} channels"
        );
        let grain = if self.groups == 1 { 1 } else { self.groups.saturating_mul(Self::GROUP_GRAIN) };
        ensure!(columns.divided_by(&grain.into()).is_some(), "its groups are too narrow");
        *channels = columns.clone();
        Ok(shape)
    }
}
