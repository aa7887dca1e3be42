// Asynchronous copies and warp-wide products, which every card from Ampere on has.
#pragma once
#include "fragments.cuh"

// Copies 16 bytes to shared memory, of which the first `bytes` are read and the rest are zeros.
DEVICE void copy_async(u32 to, const void* from, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
}
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING> DEVICE void await_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }

// Copies ROWS rows of ROW_BYTES to `place(row, byte)`, with zeros past `height` rows and `length` bytes.
template <int ROWS, int ROW_BYTES, int THREADS, class Place>
DEVICE void copy_tile(const void* from, i64 pitch, int height, int length, Place place) {
  // A thread keeps its place within a row, which leaves little to compute for each copy.
  constexpr int ACROSS = ROW_BYTES / 16, LANES = ACROSS <= 2 ? 2 : ACROSS <= 4 ? 4 : 8, DOWN = THREADS / LANES;
  const int first_row = threadIdx.x / LANES;
  UNROLL for (int first_byte = 0; first_byte < ROW_BYTES; first_byte += 16 * LANES) {
    const int byte = first_byte + threadIdx.x % LANES * 16, bytes = max(0, min(16, length - byte));
    const u8* source = (const u8*)from + first_row * pitch + byte;
    const u32 target = place(first_row, byte), step = place(DOWN, 0) - place(0, 0);
    UNROLL for (int i = 0; i * DOWN < ROWS; ++i, source += DOWN * pitch)
      if ((ACROSS % LANES == 0 || byte < ROW_BYTES) && (ROWS % DOWN == 0 || first_row + i * DOWN < ROWS))
        copy_async(target + i * step, source, first_row < height - i * DOWN ? bytes : 0);
  }
}

// Four matrices of 8 rows of 16 bytes. Lane 8m + r gives the address of row r of matrix m.
template <bool TRANSPOSED = false> DEVICE void load_matrices(u32 (&r)[4], u32 address) {
#define LOAD_MATRICES(HOW)                                                               \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" HOW ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])                          \
               : "r"(address)                                                            \
               : "memory")
  if constexpr (TRANSPOSED) LOAD_MATRICES(".trans");
  else LOAD_MATRICES("");
}

// The row and byte that a lane points `load_matrices` at, for 16 rows of a left operand and of a right one.
DEVICE int2 left_corner() {
  return {lane_index() % 16, lane_index() / 16 * 16};
}
DEVICE int2 right_corner() { return {lane_index() % 8 + lane_index() / 16 * 8, lane_index() / 8 % 2 * 16}; }

#define MMA(HOW, C)                                                                              \
  asm("mma.sync.aligned." HOW " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : C(sums[0]), C(sums[1]), C(sums[2]), C(sums[3])                                           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

// sums[16, 8] += a[16, 32 bytes] · b[8, 32 bytes]ᵀ
template <class A, class B = A, class Sum> DEVICE void mma(Sum* sums, const u32 (&a)[4], u32 b0, u32 b1) {
  if constexpr (same<A, f16>) MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f");
  else if constexpr (same<A, bf16>) MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
  else if constexpr (same<A, u8> && same<B, u8>) MMA("m16n8k32.row.col.s32.u8.u8.s32", "+r");
  else if constexpr (same<A, u8>) MMA("m16n8k32.row.col.s32.u8.s8.s32", "+r");
  else if constexpr (same<B, u8>) MMA("m16n8k32.row.col.s32.s8.u8.s32", "+r");
  else if constexpr (same<A, i8>) MMA("m16n8k32.row.col.s32.s8.s8.s32", "+r");
  else if constexpr (same<A, e4m3>) {
    // Ampere has no FP8. Moved into an f16, a code is its value over 256; the caller makes up for that.
    const auto half = [](u32 codes) { return (codes & 0x80008000) | (codes >> 1 & 0x3f803f80); };
    UNROLL for (int shift = 0; shift < 16; shift += 8)
      mma<f16>(sums, {half(a[0] << shift), half(a[1] << shift), half(a[2] << shift), half(a[3] << shift)},
               half(b0 << shift), half(b1 << shift));
  } else {
    // An f32 is the sum of two TF32 numbers, and three of their four products keep its precision.
    const auto tf32 = [&](const u32(&a)[4], u32 b0, u32 b1) { MMA("m16n8k8.row.col.f32.tf32.tf32.f32", "+f"); };
    const auto high = [](u32 x) { return x & 0xffffe000; };
    // An infinity must meet only the leading part, or it would turn into NaN.
    const auto finite = [](u32 x) { return fabsf(__uint_as_float(x)) < INFINITY ? x : 0; };
    const auto low = [&](u32 x) {
      return __float_as_uint(__uint_as_float(finite(x)) - __uint_as_float(high(finite(x)))) + 0x1000;
    };
    tf32({low(a[0]), low(a[1]), low(a[2]), low(a[3])}, high(finite(b0)), high(finite(b1)));
    tf32({high(finite(a[0])), high(finite(a[1])), high(finite(a[2])), high(finite(a[3]))}, low(b0), low(b1));
    tf32({high(a[0]), high(a[1]), high(a[2]), high(a[3])}, high(b0), high(b1));
  }
}
