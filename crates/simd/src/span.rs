use crate::{Simd, Vector};
use bytemuck::{Pod, cast, cast_slice, cast_slice_mut};

/// The stretch of a row that one turn of [`sweep!`](crate::sweep) covers: `N` registers, or less than one at the end.
#[derive(Clone, Copy)]
pub struct Span<S, const N: usize> {
    simd: S,
    start: usize,
    lanes: usize,
}

/// Runs `$body` over positions `0..$length` with `$at` bound to each [`Span`]: four registers at a time, then one,
/// then what is left.
#[macro_export]
macro_rules! sweep {
    ($simd:expr, $length:expr, |$at:ident| $body:expr) => {{
        let (length, lanes) = ($length, $crate::Span::<_, 1>::lanes_of($simd));
        let mut start = 0;
        while length - start >= 4 * lanes {
            let $at = $crate::Span::<_, 4>::new($simd, start, lanes);
            $body;
            start += 4 * lanes;
        }
        while length - start >= lanes {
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
        Self { simd, start, lanes }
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
        let words: &[u32] = cast_slice(&row[self.start..][..N * self.lanes]);
        let mut vector = Vector::splat(self.simd, cast::<T, u32>(rest));
        for (index, register) in vector.registers.iter_mut().enumerate() {
            *register = self.simd.load(&words[index * self.lanes..][..self.lanes], *register);
        }
        vector
    }

    #[inline(always)]
    pub fn store<T: Pod>(self, row: &mut [T], vector: Vector<S, N>) {
        let words: &mut [u32] = cast_slice_mut(&mut row[self.start..][..N * self.lanes]);
        for index in 0..N {
            self.simd.store(vector.registers[index], &mut words[index * self.lanes..][..self.lanes]);
        }
    }

    /// Stores the low byte of each lane.
    #[inline(always)]
    pub fn store_bytes(self, row: &mut [u8], vector: Vector<S, N>) {
        let bytes = &mut row[self.start..][..N * self.lanes];
        for index in 0..N {
            self.simd.store_bytes(vector.registers[index], &mut bytes[index * self.lanes..][..self.lanes]);
        }
    }

    /// Loads 16-bit values into the low halves of the lanes.
    #[inline(always)]
    pub(crate) fn load_halves(self, row: &[u16]) -> Vector<S, N> {
        let (halves, mut vector) = (&row[self.start..][..N * self.lanes], Vector::splat(self.simd, 0));
        for (index, register) in vector.registers.iter_mut().enumerate() {
            *register = self.simd.load_halves(&halves[index * self.lanes..][..self.lanes]);
        }
        vector
    }

    #[inline(always)]
    pub(crate) fn store_halves(self, row: &mut [u16], vector: Vector<S, N>) {
        let halves = &mut row[self.start..][..N * self.lanes];
        for index in 0..N {
            self.simd.store_halves(vector.registers[index], &mut halves[index * self.lanes..][..self.lanes]);
        }
    }

    /// Asks the cache for this span's part of a row at `start` with `size` bytes an element.
    #[inline(always)]
    pub fn prefetch(self, start: *const u8, size: usize) {
        for offset in (0..N * S::LANES * size).step_by(64) {
            self.simd.prefetch(start.wrapping_add(self.start * size + offset));
        }
    }

    /// Repeats one register to this span's width.
    #[inline(always)]
    pub fn repeat(self, vector: Vector<S>) -> Vector<S, N> {
        Vector { simd: self.simd, registers: [vector.registers[0]; N] }
    }
}
