//! Instruction-set tokens and vector operations.
//!
//! A kernel is written once, generic over [`Simd`], in terms of [`Vector`]. [`dispatch!`] compiles it for every
//! instruction set and picks one at run time. Everything between `dispatch!` and a vector operation must be
//! `#[inline(always)]`: a function that stays out of line is compiled without the instruction set.

#[cfg(target_arch = "x86_64")]
mod amx;
#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod isa;
mod math;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
mod span;
mod storage;
mod vector;

#[cfg(target_arch = "x86_64")]
pub use amx::{Amx, Sums, Tiles};
pub use isa::Isa;
pub use span::{Span, Streams};
pub use storage::Storage;
pub use vector::Vector;

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};

/// The most lanes that any instruction set has.
pub const MAX_LANES: usize = 16;

/// Proof that the processor has an instruction set, and that set's operations on a register of 32-bit lanes.
/// Operations read the lanes as `f32` unless their name says otherwise.
pub trait Simd: Copy + Send + Sync {
    type Register: Copy;
    /// As many 16-bit values as a register has lanes.
    type Halves: Pod;
    /// The same registers with a faster [`Self::dot_bytes`], which only some processors have. Only the loops around
    /// that operation are compiled a second time, through [`with_best_dot!`].
    type Extended: Simd;

    const LANES: usize;
    const REGISTERS: usize;
    /// Whether [`Self::mul_add`] rounds once.
    const FUSES: bool = true;
    /// Whether the processor multiplies bytes as they are, without widening them first.
    const DOTS_BYTES: bool = true;
    /// Whether [`Self::dot_bounded_bytes`] is faster than [`Self::dot_bytes`].
    const PREFERS_BOUNDED: bool = false;
    /// What [`Self::dot_offset_bytes`] takes off each unsigned byte.
    const DOT_OFFSET: i32 = 0;
    /// Whether some processors with this instruction set have [`Self::dot_bf16`] as one instruction.
    const MAY_DOT_BF16: bool = false;

    /// A token that claims no extension.
    ///
    /// # Safety
    /// Detection must have made a token of this type.
    unsafe fn assume() -> Self;

    /// Whether this processor has [`Self::dot_bf16`] as one instruction.
    fn dots_bf16(self) -> bool {
        false
    }

    #[inline(always)]
    fn extended(self) -> Option<Self::Extended> {
        None
    }

    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    fn amx(self) -> Option<Amx> {
        None
    }

    /// The fewest rows that keep products of bytes at their full rate, if that is more than registers hold.
    #[inline(always)]
    fn block_height(self) -> usize {
        1
    }

    /// Runs `kernel` in a function of its own that is compiled for this instruction set.
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R;

    fn splat(self, bits: u32) -> Self::Register;
    /// Loads up to `LANES` words. Missing lanes come from `rest`.
    fn load(self, words: &[u32], rest: Self::Register) -> Self::Register;
    /// Stores up to `LANES` words.
    fn store(self, a: Self::Register, words: &mut [u32]);
    /// Stores the low byte of up to `LANES` lanes.
    fn store_bytes(self, a: Self::Register, bytes: &mut [u8]);
    /// Loads up to `LANES` 16-bit values. Missing ones are zero.
    #[inline(always)]
    fn load_halves(self, values: &[u16]) -> Self::Halves {
        let (mut halves, count) = ([Self::Halves::zeroed()], values.len().min(Self::LANES));
        cast_slice_mut(&mut halves)[..count].copy_from_slice(&values[..count]);
        halves[0]
    }
    /// Stores up to `LANES` 16-bit values.
    #[inline(always)]
    fn store_halves(self, halves: Self::Halves, values: &mut [u16]) {
        let count = values.len().min(Self::LANES);
        values[..count].copy_from_slice(&cast_slice(&[halves])[..count]);
    }
    /// [`Self::store`] past the caches, where the processor can and `words` is a whole, aligned register.
    ///
    /// # Safety
    /// [`Self::end_streams`] must follow before anything else touches `words`.
    #[inline(always)]
    unsafe fn stream(self, a: Self::Register, words: &mut [u32]) {
        self.store(a, words);
    }
    #[inline(always)]
    fn end_streams(self) {}
    /// Asks for a line to be brought into the second-level cache. Any address is allowed.
    fn prefetch(self, address: *const u8);

    fn add(self, a: Self::Register, b: Self::Register) -> Self::Register;
    fn sub(self, a: Self::Register, b: Self::Register) -> Self::Register;
    fn mul(self, a: Self::Register, b: Self::Register) -> Self::Register;
    fn div(self, a: Self::Register, b: Self::Register) -> Self::Register;
    /// `a * b + c`
    fn mul_add(self, a: Self::Register, b: Self::Register, c: Self::Register) -> Self::Register;
    /// Gives `b` if either is NaN, like `min`.
    fn max(self, a: Self::Register, b: Self::Register) -> Self::Register;
    fn min(self, a: Self::Register, b: Self::Register) -> Self::Register;
    /// To the nearest integer, halves to even.
    fn round(self, a: Self::Register) -> Self::Register;
    /// `a * 2^n` for whole `n` up to 127. Below -126 the result may be flushed to zero.
    fn scale(self, a: Self::Register, n: Self::Register) -> Self::Register;
    /// The fraction of a finite `a`, from 0 to 1, and what [`Self::scale`] takes for the rest of it.
    #[inline(always)]
    fn split(self, a: Self::Register) -> [Self::Register; 2] {
        let whole = self.round(self.sub(a, self.splat(0.5f32.to_bits())));
        [self.sub(a, whole), whole]
    }
    /// `if a < b { then } else { otherwise }`
    fn select_less(
        self,
        a: Self::Register,
        b: Self::Register,
        then: Self::Register,
        otherwise: Self::Register,
    ) -> Self::Register;

    /// Rounds to `i32`, halves to even. The result is unspecified outside its range.
    fn to_int(self, a: Self::Register) -> Self::Register;
    fn to_float(self, a: Self::Register) -> Self::Register;
    /// Rounds to nearest, ties to even.
    fn to_f16(self, a: Self::Register) -> Self::Halves;
    fn widen_f16(self, halves: Self::Halves) -> Self::Register;
    /// The low half of each lane, whose high half must be zero.
    fn low_halves(self, a: Self::Register) -> Self::Halves;
    /// Each in the low half of a lane.
    fn widen_halves(self, halves: Self::Halves) -> Self::Register;
    /// The bits of both, in order.
    fn join(self, low: Self::Halves, high: Self::Halves) -> Self::Register;
    fn int_add(self, a: Self::Register, b: Self::Register) -> Self::Register;
    fn int_mul(self, a: Self::Register, b: Self::Register) -> Self::Register;
    fn int_max(self, a: Self::Register, b: Self::Register) -> Self::Register;
    fn uint_max(self, a: Self::Register, b: Self::Register) -> Self::Register;
    fn and(self, a: Self::Register, b: Self::Register) -> Self::Register;
    fn xor(self, a: Self::Register, b: Self::Register) -> Self::Register;
    fn shift_left(self, a: Self::Register, bits: u32) -> Self::Register;
    fn shift_right(self, a: Self::Register, bits: u32) -> Self::Register;
    /// Adds to `sums` the products of each lane's two pairs of bf16 values.
    #[inline(always)]
    fn dot_bf16(self, sums: Self::Register, a: Self::Register, b: Self::Register) -> Self::Register {
        let high = self.splat(0xffff_0000);
        let sums = self.mul_add(self.and(a, high), self.and(b, high), sums);
        self.mul_add(self.shift_left(a, 16), self.shift_left(b, 16), sums)
    }
    /// Adds to each `i32` of `sums` the exact products of the lane's four unsigned and four signed bytes.
    fn dot_bytes(self, sums: Self::Register, unsigned: Self::Register, signed: Self::Register) -> Self::Register;
    /// The same, with the unsigned bytes less [`Self::DOT_OFFSET`]. Some processors multiply only bytes of one kind.
    #[inline(always)]
    fn dot_offset_bytes(
        self,
        sums: Self::Register,
        unsigned: Self::Register,
        signed: Self::Register,
    ) -> Self::Register {
        self.dot_bytes(sums, unsigned, signed)
    }

    /// [`Self::dot_bytes`] where each pair of signed bytes adds up to between -128 and 128, so that the sum of its two
    /// products fits 16 bits.
    #[inline(always)]
    fn dot_bounded_bytes(
        self,
        sums: Self::Register,
        unsigned: Self::Register,
        signed: Self::Register,
    ) -> Self::Register {
        self.dot_bytes(sums, unsigned, signed)
    }

    /// The `i32` lanes of four registers as bytes, in order. They saturate to `i8` if `signed`, and otherwise to `u8`.
    fn narrow(self, registers: [Self::Register; 4], signed: bool) -> Self::Register;

    /// Swaps lane `i` with lane `i ^ distance`, for a power of two below `LANES`.
    fn swap_lanes(self, a: Self::Register, distance: usize) -> Self::Register;
    /// The lanes of `a` and `b` in turn.
    fn zip(self, a: Self::Register, b: Self::Register) -> [Self::Register; 2];
    /// Transposes the square that the first `LANES` registers make.
    #[inline(always)]
    fn transpose(self, rows: &mut [Self::Register; MAX_LANES]) {
        // Each perfect shuffle moves one bit of the row number into the lane number.
        for _ in 0..Self::LANES.ilog2() {
            let before = *rows;
            for i in 0..Self::LANES / 2 {
                [rows[2 * i], rows[2 * i + 1]] = self.zip(before[i], before[i + Self::LANES / 2]);
            }
        }
    }
}

/// Implements methods of [`Simd`] that are each one expression of intrinsics. Types that are left out are registers.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! intrinsics {
    (@type) => { Self::Register };
    (@type $Type:ident) => { Self::$Type };
    ($($name:ident $(<$Result:ident>)? ($($argument:ident $(: $Type:ident)?),*) $body:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: intrinsics!(@type $($Type)?)),*) -> intrinsics!(@type $($Result)?) {
            // SAFETY: a token exists only where detection found its instruction set.
            unsafe { $body }
        }
    )*};
}

/// Calls `$kernel` in a function of its own that has these target features. It is unsafe without them.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! compiled_for {
    ($features:literal, $kernel:expr) => {{
        #[inline(never)]
        #[target_feature(enable = $features)]
        fn enabled<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        enabled($kernel)
    }};
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use {compiled_for, intrinsics};
