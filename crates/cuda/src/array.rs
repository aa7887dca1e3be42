//! A strided view of memory on the card.

use crate::weights::Weight;
use itertools::Itertools;
use qfuse_ir::DType;
use qfuse_runtime::strides_of;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Memory {
    /// A buffer of the call, by index.
    Scratch(usize),
    Weight(Weight),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Array {
    pub memory: Memory,
    /// How it is stored, which for an f32 value may be in 16 bits.
    pub dtype: DType,
    /// This and the strides count elements.
    pub first: isize,
    pub shape: Vec<usize>,
    pub strides: Vec<isize>,
}

/// The widest access of a thread, in bytes.
pub(crate) const ALIGNMENT: usize = 16;

impl Array {
    pub fn new(memory: Memory, dtype: DType, shape: &[usize]) -> Self {
        Self { memory, dtype, first: 0, shape: shape.to_vec(), strides: strides_of(shape).to_vec() }
    }

    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    pub fn count(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn is_constant(&self) -> bool {
        matches!(self.memory, Memory::Weight(_))
    }

    /// The size of an axis, counted from the last as 1.
    pub fn size(&self, from_last: usize) -> usize {
        self.shape[self.rank() - from_last]
    }

    /// The stride of such an axis, or 0 if it has one entry.
    pub fn stride(&self, from_last: usize) -> usize {
        if self.size(from_last) == 1 { 0 } else { self.strides[self.rank() - from_last].unsigned_abs() }
    }

    /// All axes but some last ones.
    pub fn leading(&self, last: usize) -> &[usize] {
        &self.shape[..self.rank().saturating_sub(last)]
    }

    fn moving_strides(&self) -> impl Iterator<Item = isize> {
        self.shape.iter().zip(&self.strides).map(|(&size, &stride)| if size > 1 { stride } else { 0 })
    }

    pub fn is_dense(&self) -> bool {
        self.first == 0 && self.moving_strides().eq(self.reshaped(&self.shape).moving_strides())
    }

    /// Whether its rows are contiguous, and all start on a multiple of `grain` elements.
    pub fn has_aligned_rows(&self, grain: usize) -> bool {
        let mut starts = self.moving_strides().take(self.rank() - 1).chain([self.first]);
        self.stride(1) <= 1 && (self.stride(1) == 1 || self.size(1) == 1) && starts.all(|at| at % grain as isize == 0)
    }

    /// For a dense array.
    pub fn reshaped(&self, shape: &[usize]) -> Self {
        Self::new(self.memory.clone(), self.dtype, shape)
    }

    pub fn broadcast(&self, shape: &[usize]) -> Self {
        let own = self.moving_strides().skip(self.rank().saturating_sub(shape.len()));
        let strides = std::iter::repeat_n(0, shape.len().saturating_sub(self.rank())).chain(own).collect();
        Self { shape: shape.to_vec(), strides, ..self.clone() }
    }

    pub fn permuted(&self, order: &[usize]) -> Self {
        let (shape, strides) = order.iter().map(|&axis| (self.shape[axis], self.strides[axis])).unzip();
        Self { shape, strides, ..self.clone() }
    }

    /// With its last two axes swapped.
    pub fn transposed(&self) -> Self {
        self.permuted(&(0..self.rank() - 2).chain([self.rank() - 1, self.rank() - 2]).collect_vec())
    }

    pub fn sliced(&self, axis: usize, start: usize, size: usize, step: isize) -> Self {
        let mut slice = self.clone();
        slice.first += start as isize * self.strides[axis];
        (slice.shape[axis], slice.strides[axis]) = (size, self.strides[axis].wrapping_mul(step));
        slice
    }

    /// With an axis cut into runs of `inner`.
    pub fn split(&self, axis: usize, inner: usize) -> Self {
        let mut split = self.clone();
        split.shape.splice(axis..=axis, [self.shape[axis] / inner.max(1), inner]);
        split.strides.insert(axis, self.strides[axis] * inner as isize);
        split
    }

    /// With a new axis, along which nothing moves.
    pub fn repeated(&self, axis: usize, size: usize) -> Self {
        let mut repeated = self.clone();
        repeated.shape.insert(axis, size);
        repeated.strides.insert(axis, 0);
        repeated
    }
}

/// The sizes of a shape and the strides of some arrays over it, with neighbouring axes merged where all of them allow.
/// At least one axis is left.
pub(crate) fn merged(shape: &[usize], strides: &[&[isize]]) -> (Vec<isize>, Vec<Vec<isize>>) {
    let axes = (0..shape.len()).filter(|&axis| shape[axis] != 1).map(|axis| (shape[axis] as isize, axis));
    let axes = axes.coalesce(|(outer_size, outer), (size, inner)| {
        let continues = strides.iter().all(|strides| strides[outer] == strides[inner] * size);
        if continues { Ok((outer_size * size, inner)) } else { Err(((outer_size, outer), (size, inner))) }
    });
    let (sizes, axes): (Vec<_>, Vec<_>) = axes.unzip();
    let kept = |strides: &&[isize]| axes.iter().map(|&axis| strides[axis]).pad_using(1, |_| 0).collect();
    (sizes.into_iter().pad_using(1, |_| 1).collect(), strides.iter().map(kept).collect())
}
