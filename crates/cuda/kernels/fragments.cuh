// The register layout that every tensor-core instruction shares. Lane 4g + t of a warp holds, of 16 rows:
//   sums[4j + 2h + e]   row g + 8h, column 8j + 2t + e                      h, e in {0, 1}
//   a[2j + h]           row g + 8h, bytes 16j + 4t to 16j + 4t + 3 of K     j, h in {0, 1}
// One instruction covers 32 bytes of K, whatever the type.
#pragma once
#include "threads.cuh"

// Where a tile with rows of 64 or 128 bytes, starting on 1024, keeps the byte at row * ROW_BYTES + column.
template <int ROW_BYTES> DEVICE u32 swizzle(u32 offset) { return offset ^ (offset >> 3 & (ROW_BYTES - 16)); }

// Transposes four words among four neighbouring lanes.
DEVICE void transpose_words(u32 (&words)[4]) {
  UNROLL for (int distance = 1; distance < 4; distance *= 2) {
    const bool is_upper = lane_index() & distance;
    UNROLL
    for (int i = 0; i < 4; ++i)
      if (!(i & distance)) {
        const u32 got = __shfl_xor_sync(~0u, is_upper ? words[i] : words[i + distance], distance);
        if (is_upper) words[i] = got;
        else words[i + distance] = got;
      }
  }
}

// Stores a warp's 16 rows from `value(i)`, for sum i. `height` and `width` say how much of them exists.
// WHOLE rows have a multiple of 8 columns, and each 8 of them are aligned. e4m3 codes saturate.
template <int COLUMNS, bool WHOLE, class T, class Value>
DEVICE void store_rows(T* first, i64 pitch, int height, int width, Value value) {
  const int g = lane_index() / 4, t = lane_index() % 4;
  T* const rows[2] = {first + g * pitch, first + (g + 8) * pitch};
  const int stored[2] = {g < height ? width : 0, g + 8 < height ? width : 0};
  if constexpr (WHOLE && (is_half<T> || same<T, e4m3>) && COLUMNS % 32 == 0) {
    // After a transpose each lane has 8 neighbouring columns.
    UNROLL for (int j = 0; j < COLUMNS / 8; j += 4) {
      const auto at = [&](int i, int within) { return value(4 * (j + i) + within); };
      const int column = 8 * (j + t);
      u32 words[4];
      if constexpr (same<T, e4m3>) {
        UNROLL for (int i = 0; i < 4; ++i)
          words[i] = pack_e4m3(at(i, 0), at(i, 1), at(i, 2), at(i, 3));
        transpose_words(words);
      }
      UNROLL for (int h = 0; h < 2; ++h) {
        if constexpr (same<T, e4m3>) {
          const auto four = [&](int i) { return __byte_perm(words[i], words[i + 1], h ? 0x7632 : 0x5410); };
          if (column < stored[h]) *(uint2*)(rows[h] + column) = {four(0), four(2)};
        } else {
          UNROLL for (int i = 0; i < 4; ++i)
            words[i] = pack_pair<T>(at(i, 2 * h), at(i, 2 * h + 1));
          transpose_words(words);
          if (column < stored[h]) *(uint4*)(rows[h] + column) = {words[0], words[1], words[2], words[3]};
        }
      }
    }
  } else {
    const auto element = [&](int i) {
      if constexpr (same<T, e4m3>) return e4m3{u8(pack_e4m3(value(i), 0, 0, 0))};
      else return narrow<T>(value(i));
    };
    struct alignas(2 * sizeof(T)) Pair {
      T left, right;
    };
    UNROLL for (int i = 0; i < COLUMNS / 2; i += 2) {
      const int column = i / 4 * 8 + 2 * t, h = i / 2 % 2;
      const Pair pair{element(i), element(i + 1)};
      if constexpr (WHOLE) {
        if (column < stored[h]) *(Pair*)(rows[h] + column) = pair;
      } else {
        if (column < stored[h]) rows[h][column] = pair.left;
        if (column + 1 < stored[h]) rows[h][column + 1] = pair.right;
      }
    }
  }
}
