use crate::{Amx, Simd, compiled_for, intrinsics};
use std::arch::x86_64::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Avx512Vnni {
    bf16: bool,
    amx: Option<Amx>,
}

impl Avx512Vnni {
    pub(crate) fn detect() -> Option<Self> {
        (is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512vnni"))
        .then_some(Self { bf16: is_x86_feature_detected!("avx512bf16"), amx: None })
    }

    pub(crate) fn with_amx(self) -> Option<Self> {
        Amx::detect().map(|amx| Self { amx: Some(amx), ..self })
    }
}

#[inline(always)]
fn first_lanes(count: usize) -> __mmask16 {
    ((1u32 << count) - 1) as __mmask16
}

#[inline(always)]
fn int(a: __m512) -> __m512i {
    // SAFETY: both are 64 bytes of plain data.
    unsafe { std::mem::transmute(a) }
}

#[inline(always)]
fn float(a: __m512i) -> __m512 {
    // SAFETY: both are 64 bytes of plain data.
    unsafe { std::mem::transmute(a) }
}

impl Simd for Avx512Vnni {
    type Register = __m512;
    type Halves = __m256i;
    type Extended = Self;

    const LANES: usize = 16;
    const REGISTERS: usize = 32;
    const MAY_DOT_BF16: bool = true;

    #[inline(always)]
    fn amx(self) -> Option<Amx> {
        self.amx
    }

    #[inline(always)]
    fn block_height(self) -> usize {
        self.amx.map_or(1, |_| 2 * Amx::SIDE)
    }

    #[inline(always)]
    fn dots_bf16(self) -> bool {
        self.bf16
    }

    #[inline(always)]
    fn dot_bf16(self, sums: __m512, a: __m512, b: __m512) -> __m512 {
        // In assembly, since the intrinsic would need a second copy of every kernel, compiled with its feature.
        #[inline]
        #[target_feature(enable = "avx512f")]
        unsafe fn instruction(mut sums: __m512, a: __m512, b: __m512) -> __m512 {
            // SAFETY: it touches only these registers.
            unsafe {
                std::arch::asm!(
                    "vdpbf16ps {}, {}, {}", inout(zmm_reg) sums, in(zmm_reg) a, in(zmm_reg) b,
                    options(pure, nomem, nostack, preserves_flags),
                );
            }
            sums
        }
        assert!(self.bf16);
        // SAFETY: detection found the instruction.
        unsafe { instruction(sums, a, b) }
    }

    #[inline(always)]
    unsafe fn assume() -> Self {
        Self { bf16: false, amx: None }
    }

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        // SAFETY: the token proves that these features were detected.
        unsafe { compiled_for!("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni", kernel) }
    }

    #[inline(always)]
    fn splat(self, bits: u32) -> __m512 {
        // SAFETY: the token proves the instruction set.
        unsafe { _mm512_set1_ps(f32::from_bits(bits)) }
    }

    #[inline(always)]
    fn load(self, words: &[u32], rest: __m512) -> __m512 {
        // SAFETY: only lanes inside the slice are read.
        unsafe {
            match words.len() {
                16.. => _mm512_loadu_ps(words.as_ptr().cast()),
                count => _mm512_mask_loadu_ps(rest, first_lanes(count), words.as_ptr().cast()),
            }
        }
    }

    #[inline(always)]
    fn store(self, a: __m512, words: &mut [u32]) {
        // SAFETY: only lanes inside the slice are written.
        unsafe {
            match words.len() {
                16.. => _mm512_storeu_ps(words.as_mut_ptr().cast(), a),
                count => _mm512_mask_storeu_ps(words.as_mut_ptr().cast(), first_lanes(count), a),
            }
        }
    }

    #[inline(always)]
    fn store_bytes(self, a: __m512, bytes: &mut [u8]) {
        // SAFETY: only lanes inside the slice are written.
        unsafe {
            let narrow = _mm512_cvtepi32_epi8(int(a));
            match bytes.len() {
                16.. => _mm_storeu_si128(bytes.as_mut_ptr().cast(), narrow),
                count => _mm_mask_storeu_epi8(bytes.as_mut_ptr().cast(), first_lanes(count), narrow),
            }
        }
    }

    #[inline(always)]
    fn load_halves(self, values: &[u16]) -> __m256i {
        // SAFETY: only lanes inside the slice are read.
        unsafe {
            match values.len() {
                16.. => _mm256_loadu_si256(values.as_ptr().cast()),
                count => _mm256_maskz_loadu_epi16(first_lanes(count), values.as_ptr().cast()),
            }
        }
    }

    #[inline(always)]
    fn store_halves(self, halves: __m256i, values: &mut [u16]) {
        // SAFETY: only lanes inside the slice are written.
        unsafe {
            match values.len() {
                16.. => _mm256_storeu_si256(values.as_mut_ptr().cast(), halves),
                count => _mm256_mask_storeu_epi16(values.as_mut_ptr().cast(), first_lanes(count), halves),
            }
        }
    }

    #[inline(always)]
    unsafe fn stream(self, a: __m512, words: &mut [u32]) {
        let place = words.as_mut_ptr().cast::<__m512>();
        if words.len() < 16 || !place.is_aligned() {
            return self.store(a, words);
        }
        // SAFETY: the register fits and is aligned, and the caller fences.
        unsafe { _mm512_stream_ps(place.cast(), a) }
    }

    #[inline(always)]
    fn end_streams(self) {
        // SAFETY: every x86-64 processor has it.
        unsafe { _mm_sfence() }
    }

    #[inline(always)]
    fn narrow(self, [a, b, c, d]: [__m512; 4], signed: bool) -> __m512 {
        // SAFETY: the token proves the instruction set.
        unsafe {
            let (low, high) = (_mm512_packs_epi32(int(a), int(b)), _mm512_packs_epi32(int(c), int(d)));
            let bytes = if signed { _mm512_packs_epi16(low, high) } else { _mm512_packus_epi16(low, high) };
            // Packing works within each 128 bits.
            float(_mm512_permutexvar_epi32(
                _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15),
                bytes,
            ))
        }
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        // SAFETY: a prefetch never faults.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
    }

    intrinsics! {
        add(a, b) _mm512_add_ps(a, b);
        sub(a, b) _mm512_sub_ps(a, b);
        mul(a, b) _mm512_mul_ps(a, b);
        div(a, b) _mm512_div_ps(a, b);
        mul_add(a, b, c) _mm512_fmadd_ps(a, b, c);
        max(a, b) _mm512_max_ps(a, b);
        min(a, b) _mm512_min_ps(a, b);
        round(a) _mm512_roundscale_ps::<{ _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC }>(a);
        scale(a, n) _mm512_scalef_ps(a, n);
        select_less(a, b, then, otherwise) _mm512_mask_blend_ps(_mm512_cmp_ps_mask::<_CMP_LT_OQ>(a, b), otherwise, then);
        to_int(a) float(_mm512_cvtps_epi32(a));
        to_float(a) _mm512_cvtepi32_ps(int(a));
        to_f16<Halves>(a) _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(a);
        // Only this form of the intrinsic can take its operand from memory.
        widen_f16(halves: Halves) _mm512_cvt_roundph_ps::<_MM_FROUND_CUR_DIRECTION>(halves);
        low_halves<Halves>(a) _mm512_cvtepi32_epi16(int(a));
        widen_halves(halves: Halves) float(_mm512_cvtepu16_epi32(halves));
        join(low: Halves, high: Halves) float(_mm512_inserti64x4::<1>(_mm512_castsi256_si512(low), high));
        int_add(a, b) float(_mm512_add_epi32(int(a), int(b)));
        int_mul(a, b) float(_mm512_mullo_epi32(int(a), int(b)));
        int_max(a, b) float(_mm512_max_epi32(int(a), int(b)));
        uint_max(a, b) float(_mm512_max_epu32(int(a), int(b)));
        and(a, b) _mm512_and_ps(a, b);
        xor(a, b) _mm512_xor_ps(a, b);
        dot_bytes(sums, unsigned, signed) float(_mm512_dpbusd_epi32(int(sums), int(unsigned), int(signed)));
    }

    /// `vscalefps` takes the floor of its exponent itself.
    #[inline(always)]
    fn split(self, a: __m512) -> [__m512; 2] {
        // SAFETY: the token proves the instruction set.
        [unsafe { _mm512_reduce_ps::<{ _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC }>(a) }, a]
    }

    #[inline(always)]
    fn shift_left(self, a: __m512, bits: u32) -> __m512 {
        // SAFETY: the token proves the instruction set.
        unsafe { float(_mm512_sllv_epi32(int(a), int(self.splat(bits)))) }
    }

    #[inline(always)]
    fn shift_right(self, a: __m512, bits: u32) -> __m512 {
        // SAFETY: the token proves the instruction set.
        unsafe { float(_mm512_srlv_epi32(int(a), int(self.splat(bits)))) }
    }

    #[inline(always)]
    fn swap_lanes(self, a: __m512, distance: usize) -> __m512 {
        // SAFETY: the token proves the instruction set.
        unsafe {
            match distance {
                1 => _mm512_permute_ps::<0b10_11_00_01>(a),
                2 => _mm512_permute_ps::<0b01_00_11_10>(a),
                4 => _mm512_shuffle_f32x4::<0b10_11_00_01>(a, a),
                _ => _mm512_shuffle_f32x4::<0b01_00_11_10>(a, a),
            }
        }
    }

    #[inline(always)]
    fn zip(self, a: __m512, b: __m512) -> [__m512; 2] {
        // SAFETY: the token proves the instruction set.
        unsafe {
            let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
            [_mm512_permutex2var_ps(a, low, b), _mm512_permutex2var_ps(a, high, b)]
        }
    }
}
