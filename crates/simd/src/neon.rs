use crate::{Simd, compiled_for, intrinsics};
use bytemuck::{Pod, cast};
use std::arch::{aarch64::*, asm, is_aarch64_feature_detected};

/// NEON with the dot product of signed bytes, and if `I8MM`, with that of unsigned by signed ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Neon<const I8MM: bool = false> {
    extends: bool,
}

impl Neon {
    pub(crate) fn detect(i8mm: bool) -> Option<Self> {
        (is_aarch64_feature_detected!("dotprod") && (!i8mm || is_aarch64_feature_detected!("i8mm")))
            .then_some(Self { extends: i8mm })
    }
}

/// Dot products in assembly, since their intrinsics are not stable.
macro_rules! dot_products {
    ($($name:ident $feature:literal;)*) => {$(
        #[inline]
        #[target_feature(enable = $feature)]
        fn $name(mut sums: float32x4_t, a: float32x4_t, b: float32x4_t) -> float32x4_t {
            // SAFETY: it touches only these registers.
            unsafe {
                asm!(
                    concat!(stringify!($name), " {:v}.4s, {:v}.16b, {:v}.16b"), inout(vreg) sums, in(vreg) a, in(vreg) b,
                    options(pure, nomem, nostack, preserves_flags),
                );
            }
            sums
        }
    )*};
}
dot_products! {
    sdot "dotprod";
    usdot "i8mm";
}

/// As many of `values` as fit, over `lanes`.
#[inline(always)]
fn overlaid<T: Pod>(mut lanes: [T; 4], values: &[T]) -> [T; 4] {
    write(&mut lanes, values);
    lanes
}

/// Copies up to four values. There are no masked loads or stores.
#[inline(always)]
fn write<T: Pod>(to: &mut [T], from: &[T]) {
    match (to.first_chunk_mut::<4>(), from.first_chunk()) {
        (Some(to), Some(from)) => *to = *from,
        _ => to.iter_mut().zip(from).take(3).for_each(|(to, from)| *to = *from),
    }
}

impl<const I8MM: bool> Simd for Neon<I8MM> {
    type Register = float32x4_t;
    type Halves = uint16x4_t;
    type Extended = Neon<true>;

    const LANES: usize = 4;
    const REGISTERS: usize = 32;
    const DOT_OFFSET: i32 = if I8MM { 0 } else { 128 };

    #[inline(always)]
    fn extended(self) -> Option<Neon<true>> {
        self.extends.then_some(Neon { extends: false })
    }

    #[inline(always)]
    unsafe fn assume() -> Self {
        Self { extends: false }
    }

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        // SAFETY: the token proves that these features were detected.
        unsafe { if const { I8MM } { compiled_for!("dotprod,i8mm", kernel) } else { compiled_for!("dotprod", kernel) } }
    }

    #[inline(always)]
    fn splat(self, bits: u32) -> float32x4_t {
        // SAFETY: the token proves the instruction set.
        unsafe { cast(vdupq_n_u32(bits)) }
    }

    #[inline(always)]
    fn load(self, words: &[u32], rest: float32x4_t) -> float32x4_t {
        cast(overlaid(cast(rest), words))
    }

    #[inline(always)]
    fn store(self, a: float32x4_t, words: &mut [u32]) {
        write(words, &cast::<_, [u32; 4]>(a));
    }

    #[inline(always)]
    fn store_bytes(self, a: float32x4_t, bytes: &mut [u8]) {
        // SAFETY: the token proves the instruction set.
        let narrow: [u8; 8] = unsafe { cast(vqtbl1_u8(cast(a), cast([0u8, 4, 8, 12, 0, 0, 0, 0]))) };
        write(bytes, &narrow[..4]);
    }

    #[inline(always)]
    fn narrow(self, [a, b, c, d]: [float32x4_t; 4], signed: bool) -> float32x4_t {
        // SAFETY: the token proves the instruction set.
        unsafe {
            let (low, high) =
                (vqmovn_high_s32(vqmovn_s32(cast(a)), cast(b)), vqmovn_high_s32(vqmovn_s32(cast(c)), cast(d)));
            if signed {
                cast(vqmovn_high_s16(vqmovn_s16(low), high))
            } else {
                cast(vqmovun_high_s16(vqmovun_s16(low), high))
            }
        }
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        // SAFETY: a prefetch never faults.
        unsafe { asm!("prfm pldl2keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags)) }
    }

    intrinsics! {
        add(a, b) vaddq_f32(a, b);
        sub(a, b) vsubq_f32(a, b);
        mul(a, b) vmulq_f32(a, b);
        div(a, b) vdivq_f32(a, b);
        mul_add(a, b, c) vfmaq_f32(c, a, b);
        // `fmax` and `fmaxnm` treat NaN alike on both sides.
        max(a, b) vbslq_f32(vcgtq_f32(a, b), a, b);
        min(a, b) vbslq_f32(vcltq_f32(a, b), a, b);
        round(a) vrndnq_f32(a);
        scale(a, n) {
            let exponent = vmaxq_s32(vaddq_s32(vcvtnq_s32_f32(n), vdupq_n_s32(127)), vdupq_n_s32(0));
            vmulq_f32(a, cast(vshlq_n_s32::<23>(exponent)))
        };
        select_less(a, b, then, otherwise) vbslq_f32(vcltq_f32(a, b), then, otherwise);
        to_int(a) cast(vcvtnq_s32_f32(a));
        to_float(a) vcvtq_f32_s32(cast(a));
        to_f16<Halves>(a) vreinterpret_u16_f16(vcvt_f16_f32(a));
        widen_f16(halves: Halves) vcvt_f32_f16(vreinterpret_f16_u16(halves));
        low_halves<Halves>(a) vmovn_u32(cast(a));
        widen_halves(halves: Halves) cast(vmovl_u16(halves));
        join(low: Halves, high: Halves) cast(vcombine_u16(low, high));
        int_add(a, b) cast(vaddq_s32(cast(a), cast(b)));
        int_mul(a, b) cast(vmulq_s32(cast(a), cast(b)));
        int_max(a, b) cast(vmaxq_s32(cast(a), cast(b)));
        uint_max(a, b) cast(vmaxq_u32(cast(a), cast(b)));
        and(a, b) cast(vandq_u32(cast(a), cast(b)));
        xor(a, b) cast(veorq_u32(cast(a), cast(b)));
        dot_offset_bytes(sums, unsigned, signed) if I8MM {
            usdot(sums, unsigned, signed)
        } else {
            sdot(sums, cast(veorq_u8(cast(unsigned), vdupq_n_u8(0x80))), signed)
        };
    }

    #[inline(always)]
    fn dot_bytes(self, sums: float32x4_t, unsigned: float32x4_t, signed: float32x4_t) -> float32x4_t {
        let (sums, zero) = (self.dot_offset_bytes(sums, unsigned, signed), self.splat(0));
        // SAFETY: the token proves the instruction set.
        unsafe {
            if I8MM { sums } else { cast(vsubq_s32(cast(sums), cast(self.dot_offset_bytes(zero, zero, signed)))) }
        }
    }

    #[inline(always)]
    fn shift_left(self, a: float32x4_t, bits: u32) -> float32x4_t {
        // SAFETY: the token proves the instruction set.
        unsafe { cast(vshlq_u32(cast(a), vdupq_n_s32(bits as i32))) }
    }

    #[inline(always)]
    fn shift_right(self, a: float32x4_t, bits: u32) -> float32x4_t {
        // SAFETY: the token proves the instruction set.
        unsafe { cast(vshlq_u32(cast(a), vdupq_n_s32(-(bits as i32)))) }
    }

    #[inline(always)]
    fn swap_lanes(self, a: float32x4_t, distance: usize) -> float32x4_t {
        // SAFETY: the token proves the instruction set.
        unsafe { if distance == 1 { vrev64q_f32(a) } else { vextq_f32::<2>(a, a) } }
    }

    #[inline(always)]
    fn zip(self, a: float32x4_t, b: float32x4_t) -> [float32x4_t; 2] {
        // SAFETY: the token proves the instruction set.
        unsafe { [vzip1q_f32(a, b), vzip2q_f32(a, b)] }
    }
}
