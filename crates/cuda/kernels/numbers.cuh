// The element types, with the conversions of the ONNX Cast operator. Every kernel starts with this file, and then with
// the constants and the `Params` that were generated for it.
#pragma once

using u8 = unsigned char;
using i8 = signed char;
using u16 = unsigned short;
using i16 = short;
using u32 = unsigned;
using i32 = int;
using u64 = unsigned long long;
using i64 = long long;
using f32 = float;
using f64 = double;

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define INFINITY __int_as_float(0x7f800000)
#define NAN __int_as_float(0x7fffffff)

constexpr float LOG2_E = 1.44269504f, SMALLEST_NORMAL = 1.17549435e-38f;

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;
template <bool FIRST, class A, class B> struct Choice {
  using Type = A;
};
template <class A, class B> struct Choice<false, A, B> {
  using Type = B;
};
template <bool FIRST, class A, class B> using Either = typename Choice<FIRST, A, B>::Type;

// An operand that a node lacks is a pointer to this.
struct absent {
  u8 bits;
};
#define HAS(pointer) (!same<decltype(pointer), absent*>)

// Filled by the driver, for the copy engine.
struct alignas(64) TensorMap {
  u64 opaque[16];
};

struct flag {
  u8 bits;
};
struct u4 {
  u8 bits;
};
struct i4 {
  i8 bits;
};
struct f16 {
  u16 bits;
};
struct bf16 {
  u16 bits;
};

template <class T> constexpr bool is_half = same<T, f16> || same<T, bf16>;
template <class T> constexpr bool is_real = same<T, f32> || same<T, f64>;

DEVICE float power_of_two(int exponent) { return __int_as_float((exponent + 127) << 23); }

// These two keep NaN.
DEVICE float larger(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
DEVICE float smaller(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

enum Specials { FINITE, UNSIGNED_ZERO, IEEE };

template <int MANTISSA, int BIAS, Specials SPECIALS, int LARGEST> struct Minifloat {
  u8 bits;

  // To this format's precision, as if there were no largest.
  static DEVICE float round(float size) {
    const int binade = min(max(__float_as_int(size) & 0x7f800000, (128 - BIAS) << 23), 147 << 23);
    const float rounder = __int_as_float(binade + ((23 - MANTISSA) << 23));
    return __fadd_rn(__fadd_rn(size, rounder), -rounder);
  }
  static DEVICE float nearest(float x) { return copysignf(round(smaller(fabsf(x), LARGEST)), x); }

  static DEVICE Minifloat encode(float x) {
    const float size = round(fabsf(x));
    const u32 sign = __float_as_uint(x) >> 24 & 0x80;
    const u32 code = size < power_of_two(1 - BIAS) ? u32(size * power_of_two(BIAS + MANTISSA - 1))
                                                   : (__float_as_uint(size) - ((127 - BIAS) << 23)) >> (23 - MANTISSA);
    if (size <= LARGEST) return {u8(SPECIALS == UNSIGNED_ZERO && code == 0 ? 0 : sign | code)};
    return {u8(SPECIALS == UNSIGNED_ZERO ? 0x80 : SPECIALS == IEEE && x == x ? sign | 0x7c : sign | 0x7f)};
  }

  DEVICE float decode() const {
    const int code = bits & 0x7f;
    if (SPECIALS == FINITE ? code == 0x7f : SPECIALS == IEEE ? code > 0x7c : bits == 0x80) return NAN;
    const float size = SPECIALS == IEEE && code == 0x7c ? INFINITY
                       : code >> MANTISSA ? __int_as_float((code << (23 - MANTISSA)) + ((127 - BIAS) << 23))
                                          : code * power_of_two(1 - BIAS - MANTISSA);
    return bits & 0x80 ? -size : size;
  }
};
using e4m3 = Minifloat<3, 7, FINITE, 448>;
using e4m3fnuz = Minifloat<3, 8, UNSIGNED_ZERO, 240>;
using e5m2 = Minifloat<2, 15, IEEE, 57344>;
using e5m2fnuz = Minifloat<2, 16, UNSIGNED_ZERO, 57344>;

template <class T> constexpr bool is_minifloat = false;
template <int M, int B, Specials S, int L> constexpr bool is_minifloat<Minifloat<M, B, S, L>> = true;

// Powers of two. Encoding rounds the magnitude up, and saturates.
struct e8m0 {
  u8 bits;

  static DEVICE e8m0 encode(float x) {
    const u32 above = min((__float_as_uint(fabsf(x)) + 0x7fffff) >> 23, 254u);
    return {u8(x != x ? 255 : fabsf(x) <= SMALLEST_NORMAL / 2 ? 0 : above)};
  }
  DEVICE float decode() const { return bits == 255 ? NAN : bits ? __int_as_float(bits << 23) : SMALLEST_NORMAL / 2; }
};
template <> constexpr bool is_minifloat<e8m0> = true;

// HiFloat8, whose mantissa has three bits near 1 and fewer as the exponent grows either way.
struct hif8 {
  u8 bits;

  DEVICE float decode() const {
    const int code = bits & 0x7f, width = code >= 0x60 ? 1 : code >= 0x40 ? 2 : 3;
    const int leading = code >= 0x60 ? 8 : code >= 0x40 ? 4 : code >= 0x20 ? 2 : code >> 4;
    const int reach = leading ? leading | (code >> width & (leading - 1)) : 0;
    const float normal =
        power_of_two(code >> width & leading ? -reach : reach) * (1 + (code % (1 << width)) / float(1 << width));
    const float size = code == 0 ? 0.f : code < 8 ? power_of_two(code - 23) : code == 0x6f ? INFINITY : normal;
    return bits == 0x80 ? NAN : bits & 0x80 ? -size : size;
  }
  // The fused kernels never store these codes, so a search is fast enough.
  static DEVICE hif8 encode(float x) {
    const float wanted = fabsf(x) >= 40960.f ? x * INFINITY : nearest(x);
    for (int code = 0; code < 256; ++code)
      if (hif8{u8(code)}.decode() == wanted) return {u8(code)};
    return {0x80};
  }
  static DEVICE float nearest(float x) {
    const float size = smaller(fabsf(x), 32768.f);
    const int reach = abs((__float_as_int(size) >> 23) - 127);
    const int last_place = 1 << (23 - (reach < 4) - (reach < 8) - (reach < 16));
    const float rounded = __int_as_float((__float_as_int(size) + last_place / 2) & -last_place);
    if (x != x) return x;
    return copysignf(size < power_of_two(-23) ? 0.f : size < power_of_two(-22) ? power_of_two(-22) : rounded, x);
  }
};

template <> constexpr bool is_minifloat<hif8> = true;

// An element as a number of the language.
template <class T> DEVICE auto widen(T x) {
  if constexpr (same<T, f16>) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
    return wide;
  } else if constexpr (same<T, bf16>) return __uint_as_float(u32(x.bits) << 16);
  else if constexpr (is_minifloat<T>) return x.decode();
  else if constexpr (same<T, flag>) return int(x.bits != 0);
  else if constexpr (same<T, u4> || same<T, i4> || same<T, absent>) return int(x.bits);
  else return x;
}

// Two 16-bit floats. The first lands in the low bits.
template <class T> DEVICE u32 pack_pair(float a, float b) {
  u32 packed;
  if constexpr (same<T, f16>) asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(packed) : "f"(a), "f"(b));
  else asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(packed) : "f"(a), "f"(b));
  return packed;
}
template <class T> DEVICE float2 unpack_pair(u32 packed) {
  if constexpr (same<T, f16>) return {widen(f16{u16(packed)}), widen(f16{u16(packed >> 16)})};
  else return {__uint_as_float(packed << 16), __uint_as_float(packed & 0xffff0000)};
}

// Four e4m3 codes, rounded to nearest even and saturated. The first lands in the lowest bits.
DEVICE u32 pack_e4m3(float a, float b, float c, float d) {
#if __CUDA_ARCH__ >= 890
  u32 packed;
  asm("{.reg .b16 lo, hi; cvt.rn.satfinite.e4m3x2.f32 lo, %2, %1;"
      " cvt.rn.satfinite.e4m3x2.f32 hi, %4, %3; mov.b32 %0, {lo, hi};}"
      : "=r"(packed)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return packed;
#else
  const auto code = [](float x) { return u32(e4m3::encode(e4m3::nearest(x)).bits); };
  return code(a) | code(b) << 8 | code(c) << 16 | code(d) << 24;
#endif
}

// Narrows so that rounding again, to fewer bits, gives what rounding once would.
template <class D> DEVICE float to_odd(D x) {
  if constexpr (same<D, f32>) return x;
  const float toward_zero = __double2float_rz(f64(x));
  return __uint_as_float(__float_as_uint(toward_zero) | (f64(toward_zero) != f64(x)));
}

// Floats saturate on the way to integers, integers wrap, and floats overflow as their formats do.
template <class T, class D> DEVICE T narrow(D x) {
  if constexpr (same<T, D> || is_real<T>) return T(x);
  else if constexpr (is_half<T>) return {u16(pack_pair<T>(to_odd(x), 0.f))};
  else if constexpr (is_minifloat<T>) return T::encode(to_odd(x));
  else if constexpr (same<T, flag> || same<T, absent>) return {x != 0};
  else if constexpr (same<T, u4>) return {u8(is_real<D> ? min(int(narrow<u8>(x)), 15) : i64(x) & 15)};
  else if constexpr (same<T, i4>) return {i8(is_real<D> ? max(min(int(narrow<i8>(x)), 7), -8) : i8(i64(x) << 4) >> 4)};
  else if constexpr (is_real<D>) {
    constexpr T LOWEST = T(-1) < 0 ? T(1ull << (8 * sizeof(T) - 1)) : 0, HIGHEST = ~LOWEST;
    return x != x ? 0 : x <= D(LOWEST) ? LOWEST : x >= D(HIGHEST) ? HIGHEST : T(x);
  } else return T(x);
}

template <class D, class T> DEVICE D get(const T* array, i64 index, D otherwise = 0) {
  if constexpr (same<T, absent>) return otherwise;
  else return D(widen(array[index]));
}
template <class T, class D> DEVICE void put(T* array, i64 index, D value) {
  if constexpr (!same<T, absent>) array[index] = narrow<T>(value);
}

// The value of the code of type T that is nearest to x, with the zero point added.
template <class T> DEVICE float nearest_code(float x, float zero = 0) {
  if constexpr (is_minifloat<T>) return T::nearest(zero == 0 ? x : x + zero);
  else return smaller(larger(rintf(x) + zero, widen(narrow<T>(-INFINITY))), widen(narrow<T>(INFINITY)));
}
