use crate::{DType, Element, byte_count, show_shape, with_element};
use anyhow::{Result, ensure};
use bytemuck::{Pod, cast_slice};
use memmap2::Mmap;
use std::hash::{Hash, Hasher};
use std::{fmt, fs::File, ops::Range, sync::Arc};

/// Up to this many bytes, tensors are equal when their contents are. Larger ones are handles, equal only to their clones.
const COMPARED_BYTES: usize = 256;

const STREAMED_BYTES: usize = 4 << 20;

/// Named arrays: the inputs or outputs of one call.
pub type Feed = Vec<(String, Tensor)>;

/// An immutable row-major array, cheap to clone.
#[derive(Clone)]
pub struct Tensor {
    dtype: DType,
    shape: Vec<usize>,
    storage: Storage,
}

/// A borrowed row-major array. The bytes must be aligned for the type.
#[derive(Clone, Copy)]
pub struct TensorView<'a> {
    pub dtype: DType,
    pub shape: &'a [usize],
    pub bytes: &'a [u8],
}

#[derive(Clone)]
enum Storage {
    Owned(Arc<dyn AsRef<[u8]> + Send + Sync>),
    Mapped(Arc<Mmap>, Range<usize>),
}

struct Elements<T>(Vec<T>);

impl<T: Pod> AsRef<[u8]> for Elements<T> {
    fn as_ref(&self) -> &[u8] {
        cast_slice(&self.0)
    }
}

impl Tensor {
    /// # Panics
    /// If `values` does not fill `shape`.
    pub fn new<T: Element>(shape: &[usize], values: Vec<T>) -> Self {
        assert_eq!(shape.iter().product::<usize>(), values.len(), "the values must fill the shape");
        Self { dtype: T::DTYPE, shape: shape.to_vec(), storage: Storage::Owned(Arc::new(Elements(values))) }
    }

    pub fn scalar<T: Element>(value: T) -> Self {
        Self::new(&[], vec![value])
    }

    pub fn vector<T: Element>(values: Vec<T>) -> Self {
        Self::new(&[values.len()], values)
    }

    /// Takes little-endian bytes.
    pub fn from_bytes(dtype: DType, shape: &[usize], bytes: Vec<u8>) -> Result<Self> {
        Self::from_owner(dtype, shape, bytes)
    }

    /// The same for anything that owns bytes.
    pub fn from_owner(dtype: DType, shape: &[usize], owner: impl AsRef<[u8]> + Send + Sync + 'static) -> Result<Self> {
        Self::checked(dtype, shape, Storage::Owned(Arc::new(owner)))
    }

    /// Maps a whole file for [`Self::mapped`]. Like any program that maps files, we count on it not changing meanwhile.
    pub fn map_file(file: &File) -> Result<Arc<Mmap>> {
        // SAFETY: the map is only read, and qfuse itself replaces files by renaming.
        Ok(Arc::new(unsafe { Mmap::map(file) }?))
    }

    pub fn mapped(dtype: DType, shape: &[usize], map: &Arc<Mmap>, range: Range<usize>) -> Result<Self> {
        let (Range { start, end }, length) = (range.clone(), map.len());
        ensure!(start <= end && end <= length, "its data lies at bytes {start} to {end}, but the file has {length}");
        Self::checked(dtype, shape, Storage::Mapped(map.clone(), range))
    }

    /// Visits some bytes of a file a piece at a time, so that they are never all in memory.
    pub fn stream(map: &Arc<Mmap>, bytes: Range<usize>, mut visit: impl FnMut(&[u8])) -> Result<()> {
        for start in bytes.clone().step_by(STREAMED_BYTES) {
            let piece = start..bytes.end.min(start + STREAMED_BYTES);
            let piece = Self::mapped(DType::U8, &[piece.len()], map, piece)?;
            visit(piece.bytes());
            piece.release_pages();
        }
        Ok(())
    }

    /// Reads a tensor as files hold it, with 4-bit elements two to a byte, the first in the low half.
    /// `read` is given the type and shape of what lies in the file.
    pub fn from_stored(
        dtype: DType,
        shape: &[usize],
        read: impl FnOnce(DType, &[usize]) -> Result<Self>,
    ) -> Result<Self> {
        if !matches!(dtype, DType::U4 | DType::I4) {
            return read(dtype, shape);
        }
        let count = byte_count(dtype, shape)?;
        let (pairs, sign) = (read(DType::U8, &[count.div_ceil(2)])?, if dtype == DType::I4 { 8 } else { 0 });
        let halves: Vec<[u8; 2]> = pairs
            .bytes()
            .iter()
            .map(|&pair| [pair & 15, pair >> 4].map(|half| (half ^ sign).wrapping_sub(sign)))
            .collect();
        let mut bytes = halves.into_flattened();
        bytes.truncate(count);
        pairs.release_pages();
        Self::from_bytes(dtype, shape, bytes)
    }

    /// What [`Self::from_stored`] reads.
    pub(crate) fn with_nibbles_packed(&self) -> Self {
        let pair = |pair: &[u8]| pair[0] & 15 | pair.get(1).map_or(0, |second| second << 4);
        if matches!(self.dtype, DType::U4 | DType::I4) {
            Self::vector(self.bytes().chunks(2).map(pair).collect())
        } else {
            self.clone()
        }
    }

    fn checked(dtype: DType, shape: &[usize], storage: Storage) -> Result<Self> {
        let tensor = Self { dtype, shape: shape.to_vec(), storage };
        tensor.view().check_size()?;
        let aligned = tensor.bytes().as_ptr().addr().is_multiple_of(dtype.size());
        Ok(if aligned { tensor } else { tensor.view().to_tensor() })
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    pub fn count(&self) -> usize {
        self.bytes().len() / self.dtype.size()
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        match &self.storage {
            Storage::Owned(values) => (**values).as_ref(),
            Storage::Mapped(map, range) => &map[range.clone()],
        }
    }

    #[inline]
    pub fn view(&self) -> TensorView<'_> {
        TensorView { dtype: self.dtype, shape: &self.shape, bytes: self.bytes() }
    }

    /// The elements, if they are of type `T`.
    pub fn values<T: Element>(&self) -> Option<&[T]> {
        (self.dtype == T::DTYPE).then(|| cast_slice(self.bytes()))
    }

    /// The elements of any type, converted.
    pub fn to_f64(&self) -> Vec<f64> {
        with_element!(self.dtype, |T| cast_slice::<u8, T>(self.bytes()).iter().map(|value| value.to_f64()).collect())
    }

    pub fn to_i64(&self) -> Vec<i64> {
        with_element!(self.dtype, |T| cast_slice::<u8, T>(self.bytes()).iter().map(|value| value.to_i64()).collect())
    }

    /// A copy of some entries along the first axis.
    pub fn rows(&self, rows: Range<usize>) -> Self {
        let (shape, each) = ([&[rows.len()], &self.shape[1..]].concat(), self.bytes().len() / self.shape[0].max(1));
        TensorView { dtype: self.dtype, shape: &shape, bytes: &self.bytes()[rows.start * each..rows.end * each] }
            .to_tensor()
    }

    pub fn reshaped(&self, shape: &[usize]) -> Result<Self> {
        Self::checked(self.dtype, shape, self.storage.clone())
    }

    /// Gives a mapped tensor's pages back to the system. They are read again if they are needed.
    pub fn release_pages(&self) {
        #[cfg(unix)]
        if let Storage::Mapped(map, range) = &self.storage {
            // SAFETY: the map is read-only and backed by a file, so dropped pages come back unchanged.
            let _ = unsafe { map.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, range.start, range.len()) };
        }
    }
}

impl TensorView<'_> {
    pub fn check_size(&self) -> Result<()> {
        let (Self { dtype, shape, bytes }, size) = (self, byte_count(self.dtype, self.shape)?);
        ensure!(size == bytes.len(), "{dtype}{} takes {size} bytes, but it has {}", show_shape(shape), bytes.len());
        Ok(())
    }

    /// The elements as `T`, which should be the type of [`DType::for_numpy`].
    pub fn converted<T: Element>(&self) -> Vec<T> {
        if self.dtype == T::DTYPE {
            return cast_slice(self.bytes).to_vec();
        }
        self.to_tensor().to_f64().into_iter().map(T::from_f64).collect()
    }

    pub fn to_tensor(&self) -> Tensor {
        with_element!(self.dtype, |T| Tensor::new::<T>(
            self.shape,
            bytemuck::try_cast_slice(self.bytes)
                .map_or_else(|_| bytemuck::pod_collect_to_vec(self.bytes), <[T]>::to_vec)
        ))
    }
}

impl PartialEq for Tensor {
    fn eq(&self, other: &Self) -> bool {
        let (a, b) = (self.bytes(), other.bytes());
        (self.dtype, &self.shape) == (other.dtype, &other.shape)
            && if a.len() <= COMPARED_BYTES { a == b } else { std::ptr::eq(a, b) }
    }
}

impl Eq for Tensor {}

impl Hash for Tensor {
    fn hash<H: Hasher>(&self, state: &mut H) {
        let bytes = self.bytes();
        if bytes.len() <= COMPARED_BYTES { bytes.hash(state) } else { bytes.as_ptr().hash(state) }
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.dtype, show_shape(&self.shape))
    }
}
