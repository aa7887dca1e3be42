//! Hands results to the caller. A large one takes its memory along, which comes back for reuse when it is dropped:
//! that saves both the copy and the page faults of fresh memory.

use qfuse_ir::{DType, Tensor, TensorView};
use qfuse_kernels::Buffer;
use std::sync::{Mutex, Weak};

/// Below this, copying is cheaper.
const SMALLEST_LEASE: usize = 32 << 10;

/// Buffers that have come back, and how many of them are worth keeping.
pub(crate) type Returned = Mutex<(Vec<Buffer>, usize)>;

pub enum Output<'a> {
    Borrowed(TensorView<'a>),
    Leased(Lease),
}

pub struct Lease {
    pub dtype: DType,
    pub shape: Vec<usize>,
    buffer: Buffer,
    home: Weak<Returned>,
}

impl Lease {
    /// Takes the buffer, unless the result is small or would keep much more memory alive than it fills.
    pub(crate) fn new(dtype: DType, shape: &[usize], buffer: &mut Buffer, home: Weak<Returned>) -> Option<Self> {
        let bytes = shape.iter().product::<usize>() * dtype.size();
        let fits = bytes >= SMALLEST_LEASE && buffer.bytes().len() <= 2 * bytes;
        fits.then(|| Self { dtype, shape: shape.to_vec(), buffer: std::mem::take(buffer), home })
    }

    fn length(&self) -> usize {
        self.shape.iter().product::<usize>() * self.dtype.size()
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        let length = self.length();
        &mut self.buffer.bytes_mut()[..length]
    }
}

impl AsRef<[u8]> for Lease {
    fn as_ref(&self) -> &[u8] {
        &self.buffer.bytes()[..self.length()]
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Some(home) = self.home.upgrade()
            && let Ok((buffers, most)) = home.lock().as_deref_mut()
        {
            buffers.push(std::mem::take(&mut self.buffer));
            buffers.drain(..buffers.len().saturating_sub(*most));
        }
    }
}

impl Output<'_> {
    pub fn view(&self) -> TensorView<'_> {
        match self {
            Self::Borrowed(view) => *view,
            Self::Leased(lease) => TensorView { dtype: lease.dtype, shape: &lease.shape, bytes: lease.as_ref() },
        }
    }

    pub fn into_tensor(self) -> Tensor {
        match self {
            Self::Borrowed(view) => view.to_tensor(),
            Self::Leased(lease) => {
                Tensor::from_owner(lease.dtype, &lease.shape.clone(), lease).expect("a lease fills its shape")
            }
        }
    }
}
