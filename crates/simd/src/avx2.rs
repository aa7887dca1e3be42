use crate::{MAX_LANES, Simd, compiled_for, intrinsics};
use bytemuck::cast;
use std::arch::{asm, x86_64::*};

/// AVX2 with FMA, and if `VNNI`, with AVX-VNNI.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Avx2<const VNNI: bool = false> {
    extends: bool,
}

impl Avx2 {
    pub(crate) fn detect(vnni: bool) -> Option<Self> {
        (is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c")
            && (!vnni || is_x86_feature_detected!("avxvnni")))
        .then_some(Self { extends: vnni })
    }
}

impl<const VNNI: bool> Avx2<VNNI> {
    #[inline(always)]
    fn first_lanes(self, count: usize) -> __m256i {
        // SAFETY: the token proves the instruction set.
        unsafe { _mm256_cmpgt_epi32(_mm256_set1_epi32(count as i32), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7)) }
    }
}

#[inline(always)]
fn int(a: __m256) -> __m256i {
    cast(a)
}

#[inline(always)]
fn float(a: __m256i) -> __m256 {
    cast(a)
}

/// An addition that the compiler cannot regroup. Left free to, it spills the sums of a tile.
#[inline]
#[target_feature(enable = "avx2")]
fn add_in_order(mut sums: __m256, terms: __m256i) -> __m256 {
    // SAFETY: it touches only its operands.
    unsafe {
        asm!(
            "vpaddd {0}, {0}, {1}", inout(ymm_reg) sums, in(ymm_reg) terms,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}

impl<const VNNI: bool> Simd for Avx2<VNNI> {
    type Register = __m256;
    type Halves = __m128i;
    type Extended = Avx2<true>;

    const LANES: usize = 8;
    const REGISTERS: usize = 16;
    const DOTS_BYTES: bool = VNNI;
    const PREFERS_BOUNDED: bool = !VNNI;

    #[inline(always)]
    fn extended(self) -> Option<Avx2<true>> {
        self.extends.then_some(Avx2 { extends: false })
    }

    #[inline(always)]
    unsafe fn assume() -> Self {
        Self { extends: false }
    }

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        // SAFETY: the token proves that these features were detected.
        unsafe {
            if const { VNNI } {
                compiled_for!("avx2,fma,f16c,avxvnni", kernel)
            } else {
                compiled_for!("avx2,fma,f16c", kernel)
            }
        }
    }

    #[inline(always)]
    fn splat(self, bits: u32) -> __m256 {
        // SAFETY: the token proves the instruction set.
        unsafe { _mm256_set1_ps(f32::from_bits(bits)) }
    }

    #[inline(always)]
    fn load(self, words: &[u32], rest: __m256) -> __m256 {
        // SAFETY: only lanes inside the slice are read.
        unsafe {
            if words.len() >= 8 {
                return _mm256_loadu_ps(words.as_ptr().cast());
            }
            let mask = self.first_lanes(words.len());
            _mm256_blendv_ps(rest, _mm256_maskload_ps(words.as_ptr().cast(), mask), float(mask))
        }
    }

    #[inline(always)]
    fn store(self, a: __m256, words: &mut [u32]) {
        // SAFETY: only lanes inside the slice are written.
        unsafe {
            match words.len() {
                8.. => _mm256_storeu_ps(words.as_mut_ptr().cast(), a),
                count => _mm256_maskstore_ps(words.as_mut_ptr().cast(), self.first_lanes(count), a),
            }
        }
    }

    #[inline(always)]
    fn store_bytes(self, a: __m256, bytes: &mut [u8]) {
        // SAFETY: the token proves the instruction set.
        let narrow = unsafe {
            let halves = _mm256_shuffle_epi8(int(a), _mm256_set1_epi32(0x0c08_0400));
            let joined = _mm_unpacklo_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256::<1>(halves));
            _mm_cvtsi128_si64(joined).to_le_bytes()
        };
        let count = bytes.len().min(8);
        bytes[..count].copy_from_slice(&narrow[..count]);
    }

    #[inline(always)]
    unsafe fn stream(self, a: __m256, words: &mut [u32]) {
        let place = words.as_mut_ptr().cast::<__m256>();
        if words.len() < 8 || !place.is_aligned() {
            return self.store(a, words);
        }
        // SAFETY: the register fits and is aligned, and the caller fences.
        unsafe { _mm256_stream_ps(place.cast(), a) }
    }

    #[inline(always)]
    fn end_streams(self) {
        // SAFETY: every x86-64 processor has it.
        unsafe { _mm_sfence() }
    }

    #[inline(always)]
    fn narrow(self, [a, b, c, d]: [__m256; 4], signed: bool) -> __m256 {
        // SAFETY: the token proves the instruction set.
        unsafe {
            let (low, high) = (_mm256_packs_epi32(int(a), int(b)), _mm256_packs_epi32(int(c), int(d)));
            let bytes = if signed { _mm256_packs_epi16(low, high) } else { _mm256_packus_epi16(low, high) };
            // Packing works within each 128 bits.
            float(_mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)))
        }
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        // SAFETY: a prefetch never faults.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
    }

    intrinsics! {
        add(a, b) _mm256_add_ps(a, b);
        sub(a, b) _mm256_sub_ps(a, b);
        mul(a, b) _mm256_mul_ps(a, b);
        div(a, b) _mm256_div_ps(a, b);
        mul_add(a, b, c) _mm256_fmadd_ps(a, b, c);
        max(a, b) _mm256_max_ps(a, b);
        min(a, b) _mm256_min_ps(a, b);
        round(a) _mm256_round_ps::<{ _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC }>(a);
        scale(a, n) {
            let exponent = _mm256_add_epi32(_mm256_cvtps_epi32(n), _mm256_set1_epi32(127));
            _mm256_mul_ps(a, float(_mm256_slli_epi32::<23>(_mm256_max_epi32(exponent, _mm256_setzero_si256()))))
        };
        select_less(a, b, then, otherwise) _mm256_blendv_ps(otherwise, then, _mm256_cmp_ps::<_CMP_LT_OQ>(a, b));
        to_int(a) float(_mm256_cvtps_epi32(a));
        to_float(a) _mm256_cvtepi32_ps(int(a));
        to_f16<Halves>(a) _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(a);
        widen_f16(halves: Halves) _mm256_cvtph_ps(halves);
        low_halves<Halves>(a) _mm_packus_epi32(_mm256_castsi256_si128(int(a)), _mm256_extracti128_si256::<1>(int(a)));
        widen_halves(halves: Halves) float(_mm256_cvtepu16_epi32(halves));
        join(low: Halves, high: Halves) float(_mm256_set_m128i(high, low));
        int_add(a, b) float(_mm256_add_epi32(int(a), int(b)));
        int_mul(a, b) float(_mm256_mullo_epi32(int(a), int(b)));
        int_max(a, b) float(_mm256_max_epi32(int(a), int(b)));
        uint_max(a, b) float(_mm256_max_epu32(int(a), int(b)));
        and(a, b) _mm256_and_ps(a, b);
        xor(a, b) _mm256_xor_ps(a, b);
        dot_bytes(sums, unsigned, signed) if const { VNNI } {
            float(_mm256_dpbusd_avx_epi32(int(sums), int(unsigned), int(signed)))
        } else {
            // `vpmaddubsw` saturates, so even and odd bytes are widened to 16 bits and multiplied apart.
            let (unsigned, signed) = (int(unsigned), int(signed));
            let even = _mm256_madd_epi16(
                _mm256_and_si256(unsigned, _mm256_set1_epi16(0xff)),
                _mm256_srai_epi16::<8>(_mm256_slli_epi16::<8>(signed)),
            );
            let odd = _mm256_madd_epi16(_mm256_srli_epi16::<8>(unsigned), _mm256_srai_epi16::<8>(signed));
            add_in_order(add_in_order(sums, even), odd)
        };
        dot_bounded_bytes(sums, unsigned, signed) if const { VNNI } {
            float(_mm256_dpbusd_avx_epi32(int(sums), int(unsigned), int(signed)))
        } else {
            let pairs = _mm256_maddubs_epi16(int(unsigned), int(signed));
            add_in_order(sums, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)))
        };
    }

    #[inline(always)]
    fn split(self, a: __m256) -> [__m256; 2] {
        // SAFETY: the token proves the instruction set.
        let whole = unsafe { _mm256_floor_ps(a) };
        [self.sub(a, whole), whole]
    }

    #[inline(always)]
    fn shift_left(self, a: __m256, bits: u32) -> __m256 {
        // SAFETY: the token proves the instruction set.
        unsafe { float(_mm256_sllv_epi32(int(a), int(self.splat(bits)))) }
    }

    #[inline(always)]
    fn shift_right(self, a: __m256, bits: u32) -> __m256 {
        // SAFETY: the token proves the instruction set.
        unsafe { float(_mm256_srlv_epi32(int(a), int(self.splat(bits)))) }
    }

    #[inline(always)]
    fn swap_lanes(self, a: __m256, distance: usize) -> __m256 {
        // SAFETY: the token proves the instruction set.
        unsafe {
            match distance {
                1 => _mm256_permute_ps::<0b10_11_00_01>(a),
                2 => _mm256_permute_ps::<0b01_00_11_10>(a),
                _ => _mm256_permute2f128_ps::<1>(a, a),
            }
        }
    }

    #[inline(always)]
    fn zip(self, a: __m256, b: __m256) -> [__m256; 2] {
        // SAFETY: the token proves the instruction set.
        unsafe {
            let (low, high) = (_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
            [_mm256_permute2f128_ps::<0x20>(low, high), _mm256_permute2f128_ps::<0x31>(low, high)]
        }
    }

    /// In half the shuffles that [`Self::zip`] would take.
    #[inline(always)]
    fn transpose(self, rows: &mut [__m256; MAX_LANES]) {
        // SAFETY: the token proves the instruction set.
        unsafe {
            let before = *rows;
            for i in 0..4 {
                rows[i] = _mm256_permute2f128_ps::<0x20>(before[i], before[i + 4]);
                rows[i + 4] = _mm256_permute2f128_ps::<0x31>(before[i], before[i + 4]);
            }
            // Two perfect shuffles then transpose the four 4x4 blocks.
            for _ in 0..2 {
                let before = *rows;
                for (from, to) in [(0, 0), (1, 2), (4, 4), (5, 6)] {
                    rows[to] = _mm256_unpacklo_ps(before[from], before[from + 2]);
                    rows[to + 1] = _mm256_unpackhi_ps(before[from], before[from + 2]);
                }
            }
        }
    }
}
