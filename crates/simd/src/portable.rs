use crate::Simd;
use bytemuck::cast;
use qfuse_scalar::f16;
use std::array::from_fn;

/// Plain Rust, which the compiler vectorises as far as the target's baseline allows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Portable;

const LANES: usize = 4;
type Register = [u32; LANES];

/// Implements methods lane by lane, reading each argument as the type it names.
macro_rules! lanewise {
    ($($name:ident($($argument:ident: $Lane:ty),*) $body:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: Register),*) -> Register {
            from_fn(|lane| {
                $(let $argument: $Lane = cast($argument[lane]);)*
                cast($body)
            })
        }
    )*};
}

/// Rounds halves to even without the library call that `round_ties_even` is on older targets.
#[inline(always)]
fn round(a: f32) -> f32 {
    const NO_FRACTION: f32 = (1 << 23) as f32;
    if a.abs() < NO_FRACTION { (a.abs() + NO_FRACTION - NO_FRACTION).copysign(a) } else { a }
}

impl Simd for Portable {
    type Register = Register;
    type Halves = [u16; 4];
    type Extended = Self;

    const LANES: usize = LANES;
    const REGISTERS: usize = 16;
    const FUSES: bool = false;
    const DOTS_BYTES: bool = false;

    #[inline(always)]
    unsafe fn assume() -> Self {
        Self
    }

    #[inline(never)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        kernel()
    }

    #[inline(always)]
    fn splat(self, bits: u32) -> Register {
        [bits; LANES]
    }

    #[inline(always)]
    fn load(self, words: &[u32], rest: Register) -> Register {
        from_fn(|lane| words.get(lane).copied().unwrap_or(rest[lane]))
    }

    #[inline(always)]
    fn store(self, a: Register, words: &mut [u32]) {
        words.iter_mut().zip(a).for_each(|(word, lane)| *word = lane);
    }

    #[inline(always)]
    fn store_bytes(self, a: Register, bytes: &mut [u8]) {
        bytes.iter_mut().zip(a).for_each(|(byte, lane)| *byte = lane as u8);
    }

    #[inline(always)]
    fn to_f16(self, a: Register) -> Self::Halves {
        a.map(|lane| f16::from_f32(f32::from_bits(lane)).to_bits())
    }

    #[inline(always)]
    fn widen_f16(self, halves: Self::Halves) -> Register {
        halves.map(|half| f16::from_bits(half).to_f32().to_bits())
    }

    #[inline(always)]
    fn low_halves(self, a: Register) -> Self::Halves {
        a.map(|lane| lane as u16)
    }

    #[inline(always)]
    fn widen_halves(self, halves: Self::Halves) -> Register {
        halves.map(u32::from)
    }

    #[inline(always)]
    fn join(self, low: Self::Halves, high: Self::Halves) -> Register {
        cast([low, high])
    }

    #[inline(always)]
    fn shift_right(self, a: Register, bits: u32) -> Register {
        a.map(|lane| lane >> bits)
    }

    #[inline(always)]
    fn narrow(self, registers: [Register; 4], signed: bool) -> Register {
        let low = if signed { -128 } else { 0 };
        registers.map(|register| cast(register.map(|lane| (lane as i32).clamp(low, low + 255) as u8)))
    }

    #[inline(always)]
    fn prefetch(self, _: *const u8) {}

    lanewise! {
        add(a: f32, b: f32) a + b;
        sub(a: f32, b: f32) a - b;
        mul(a: f32, b: f32) a * b;
        div(a: f32, b: f32) a / b;
        mul_add(a: f32, b: f32, c: f32) a * b + c;
        max(a: f32, b: f32) if a > b { a } else { b };
        min(a: f32, b: f32) if a < b { a } else { b };
        round(a: f32) round(a);
        scale(a: f32, n: f32) a * f32::from_bits(((n + 127.0) as u32) << 23);
        select_less(a: f32, b: f32, then: u32, otherwise: u32) if a < b { then } else { otherwise };
        to_int(a: f32) round(a) as i32;
        to_float(a: i32) a as f32;
        int_add(a: i32, b: i32) a.wrapping_add(b);
        int_mul(a: i32, b: i32) a.wrapping_mul(b);
        int_max(a: i32, b: i32) a.max(b);
        uint_max(a: u32, b: u32) a.max(b);
        and(a: u32, b: u32) a & b;
        xor(a: u32, b: u32) a ^ b;
        dot_bytes(sums: i32, unsigned: [u8; 4], signed: [i8; 4])
            (0..4).fold(sums, |sum, k| sum.wrapping_add(i32::from(unsigned[k]) * i32::from(signed[k])));
    }

    #[inline(always)]
    fn shift_left(self, a: Register, bits: u32) -> Register {
        a.map(|lane| lane << bits)
    }

    #[inline(always)]
    fn swap_lanes(self, a: Register, distance: usize) -> Register {
        from_fn(|lane| a[lane ^ distance])
    }

    #[inline(always)]
    fn zip(self, a: Register, b: Register) -> [Register; 2] {
        [[a[0], b[0], a[1], b[1]], [a[2], b[2], a[3], b[3]]]
    }
}
