use crate::storage::Halves;
use crate::{MAX_LANES, Simd, Vector};
use bytemuck::{Pod, cast, cast_slice, try_cast_slice_mut};
use std::{alloc::Layout, slice};

/// The stretch of a row that one turn of [`sweep!`](crate::sweep) covers: `N` registers, or less than one at the end.
#[derive(Clone, Copy)]
pub struct Span<S, const N: usize> {
    simd: S,
    start: usize,
    lanes: usize,
    streams: bool,
}

/// Lets spans store past the caches until it is dropped.
pub struct Streams<S: Simd> {
    simd: S,
    is_on: bool,
}

impl<S: Simd> Streams<S> {
    /// With `is_on` false, stores stay as they are.
    #[inline(always)]
    pub fn new(simd: S, is_on: bool) -> Self {
        Self { simd, is_on }
    }
}

impl<S: Simd> Drop for Streams<S> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.is_on {
            self.simd.end_streams();
        }
    }
}

/// Runs `$body` over positions `0..$length` with `$at` bound to each [`Span`]: four registers at a time, then one,
/// then what is left.
#[macro_export]
macro_rules! sweep {
    ($simd:expr, $length:expr, |$at:ident| $body:expr) => {{
        let (length, lanes) = ($length, $crate::Span::<_, 1>::lanes_of($simd));
        let mut start = 0;
        while start + 4 * lanes <= length {
            let $at = $crate::Span::<_, 4>::new($simd, start, lanes);
            $body;
            start += 4 * lanes;
        }
        while start + lanes <= length {
            let $at = $crate::Span::<_, 1>::new($simd, start, lanes);
            $body;
            start += lanes;
        }
        if start < length {
            let $at = $crate::Span::<_, 1>::new($simd, start, length - start);
            $body;
        }
    }};
}

impl<S: Simd, const N: usize> Span<S, N> {
    /// `N` registers from `start`, each of which uses `lanes` lanes.
    #[inline(always)]
    pub fn new(simd: S, start: usize, lanes: usize) -> Self {
        assert!(start <= isize::MAX as usize && lanes <= S::LANES);
        Self { simd, start, lanes, streams: false }
    }

    /// This span of a row as plain bits. It takes one comparison, the same as that of the loop around it, where
    /// slicing and casting take three that the compiler does not remove.
    #[inline(always)]
    fn of<T: Pod, Bits: Pod>(self, row: &[T]) -> &[Bits] {
        assert!(Layout::new::<T>() == Layout::new::<Bits>() && self.start + N * self.lanes <= row.len());
        // SAFETY: the span lies in the row, since `new` keeps that sum from overflowing, and both types are plain.
        unsafe { slice::from_raw_parts(row.as_ptr().add(self.start).cast(), N * self.lanes) }
    }

    #[inline(always)]
    fn of_mut<T: Pod, Bits: Pod>(self, row: &mut [T]) -> &mut [Bits] {
        let length = self.of::<T, Bits>(row).len();
        // SAFETY: `of` has checked the bounds and the types.
        unsafe { slice::from_raw_parts_mut(row.as_mut_ptr().add(self.start).cast(), length) }
    }

    /// The same span, with stores that go past the caches if `streams` is on.
    ///
    /// # Safety
    /// Nothing else may touch what it stores until `streams` is dropped.
    #[inline(always)]
    pub unsafe fn through(self, streams: &Streams<S>) -> Self {
        Self { streams: streams.is_on, ..self }
    }

    #[doc(hidden)]
    #[inline(always)]
    pub fn lanes_of(_: S) -> usize {
        S::LANES
    }

    /// Lanes past the end of the row are zero.
    #[inline(always)]
    pub fn load<T: Pod>(self, row: &[T]) -> Vector<S, N> {
        self.load_or(row, T::zeroed())
    }

    /// Lanes past the end of the row are `rest`.
    #[inline(always)]
    pub fn load_or<T: Pod>(self, row: &[T], rest: T) -> Vector<S, N> {
        let words: &[u32] = self.of(row);
        let mut vector = Vector::splat(self.simd, cast::<T, u32>(rest));
        for (index, register) in vector.registers.iter_mut().enumerate() {
            *register = self.simd.load(&words[index * self.lanes..][..self.lanes], *register);
        }
        vector
    }

    #[inline(always)]
    pub fn store<T: Pod>(self, row: &mut [T], vector: Vector<S, N>) {
        let words: &mut [u32] = self.of_mut(row);
        for index in 0..N {
            self.put(vector.registers[index], &mut words[index * self.lanes..][..self.lanes]);
        }
    }

    #[inline(always)]
    fn put(self, register: S::Register, words: &mut [u32]) {
        // SAFETY: the caller of `through` vouches for the words.
        if self.streams { unsafe { self.simd.stream(register, words) } } else { self.simd.store(register, words) }
    }

    /// Stores `i32` lanes as bytes, saturated to `i8` if `signed`, and otherwise to `u8`.
    /// Gives a register that starts with those bytes and is zero after them, if the span's registers are whole.
    #[inline(always)]
    pub fn store_saturated(self, row: &mut [u8], vector: Vector<S, N>, signed: bool) -> Vector<S> {
        let bytes: &mut [u8] = self.of_mut(row);
        let register = |index: usize| if index < N { vector.registers[index] } else { self.simd.splat(0) };
        let narrow = self.simd.narrow([register(0), register(1), register(2), register(3)], signed);
        if N == 4
            && self.streams
            && let Ok(words) = try_cast_slice_mut(bytes)
        {
            self.put(narrow, words);
        } else {
            let mut words = [0; MAX_LANES];
            self.simd.store(narrow, &mut words);
            bytes.copy_from_slice(&cast_slice(&words)[..bytes.len()]);
        }
        Vector { registers: [narrow] }
    }

    /// Stores the low byte of each lane.
    #[inline(always)]
    pub fn store_bytes(self, row: &mut [u8], vector: Vector<S, N>) {
        let bytes: &mut [u8] = self.of_mut(row);
        for index in 0..N {
            self.simd.store_bytes(vector.registers[index], &mut bytes[index * self.lanes..][..self.lanes]);
        }
    }

    #[inline(always)]
    pub(crate) fn load_halves<T: Pod>(self, row: &[T]) -> Halves<S, N> {
        let (values, mut halves) = (self.of::<T, u16>(row), Halves::zero(self.simd));
        for (index, part) in halves.parts.iter_mut().enumerate() {
            *part = self.simd.load_halves(&values[index * self.lanes..][..self.lanes]);
        }
        halves
    }

    #[inline(always)]
    pub(crate) fn store_halves<T: Pod>(self, row: &mut [T], halves: Halves<S, N>) {
        let values: &mut [u16] = self.of_mut(row);
        if N == 4
            && self.streams
            && let Ok(words) = try_cast_slice_mut(values)
        {
            for (&[low, high], words) in halves.parts.as_chunks().0.iter().zip(words.chunks_exact_mut(S::LANES)) {
                self.put(self.simd.join(low, high), words);
            }
            return;
        }
        for index in 0..N {
            self.simd.store_halves(halves.parts[index], &mut values[index * self.lanes..][..self.lanes]);
        }
    }

    /// Repeats one register to this span's width.
    #[inline(always)]
    pub fn repeat(self, vector: Vector<S>) -> Vector<S, N> {
        Vector { registers: [vector.registers[0]; N] }
    }
}
