use crate::{DType, Dim, Tensor};
use anyhow::{Result, bail, ensure};
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use std::fmt;

/// The longest integer vector whose elements are tracked, and the highest rank allowed.
pub(crate) const MOST_TRACKED: usize = 32;

/// No machine has this much, and sums and small multiples of it cannot overflow.
const MOST_BYTES: usize = 1 << 46;

pub type Shape = SmallVec<[Dim; 5]>;

/// What is known of a value before any call.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Type {
    pub dtype: DType,
    /// `None` where even the rank is known only at run time.
    pub shape: Option<Shape>,
    /// The elements of a scalar or short vector of integers, such as a shape.
    #[serde(skip)]
    pub elements: Option<Vec<Dim>>,
}

pub fn show_shape(shape: &[impl fmt::Display]) -> String {
    format!("[{}]", shape.iter().join(","))
}

/// The bytes of a tensor, if its rank and sizes are within the limits.
pub fn byte_count(dtype: DType, shape: &[usize]) -> Result<usize> {
    ensure!(shape.len() <= MOST_TRACKED, "it has rank {}, and the limit is {MOST_TRACKED}", shape.len());
    // Zeros are left out, so that no product of some of the sizes can overflow either.
    let bound = shape.iter().fold(dtype.size(), |bytes, &size| bytes.saturating_mul(size.max(1)));
    ensure!(bound < MOST_BYTES, "{dtype}{} is too large", show_shape(shape));
    Ok(if shape.contains(&0) { 0 } else { bound })
}

impl Type {
    pub fn new(dtype: DType, shape: impl IntoIterator<Item = impl Into<Dim>>) -> Self {
        Self { dtype, shape: Some(shape.into_iter().map(Into::into).collect()), elements: None }
    }

    pub fn of(tensor: &Tensor) -> Self {
        let tracked = !tensor.dtype().is_float() && tensor.shape().len() <= 1 && tensor.count() <= MOST_TRACKED;
        let elements = tracked.then(|| tensor.to_i64().into_iter().map(Dim::Fixed).collect());
        Self { elements, ..Self::new(tensor.dtype(), tensor.shape().iter().copied()) }
    }

    /// Refuses a type that no tensor can have.
    pub(crate) fn check(&self) -> Result<()> {
        let sizes = self.shape.iter().flatten().map(|size| usize::try_from(size.fixed().unwrap_or(1)));
        let Ok(sizes) = sizes.collect::<Result<SmallVec<[usize; 8]>, _>>() else { bail!("a size is negative") };
        byte_count(self.dtype, &sizes).map(drop)
    }

    /// The shape, if every size is a number.
    pub fn fixed_shape(&self) -> Option<Vec<usize>> {
        self.shape.as_ref()?.iter().map(Dim::size).collect()
    }

    /// The shape, if every size follows from those of the graph's inputs.
    pub fn known_shape(&self) -> Option<&Shape> {
        self.shape.as_ref().filter(|shape| shape.iter().all(Dim::is_known))
    }

    /// Whether the two have one shape in every call.
    pub fn same_shape(&self, other: &Self) -> bool {
        self.known_shape().is_some() && self.shape == other.shape
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.dtype, self.shape.as_deref().map_or("[...]".into(), show_shape))
    }
}
