// The register layout that every tensor-core instruction shares. Lane 4g + t of a warp holds, of 16 rows:
//   sums[4j + 2h + e]   row g + 8h, column 8j + 2t + e                      h, e in {0, 1}
//   a[2j + h]           row g + 8h, bytes 16j + 4t to 16j + 4t + 3 of K     j, h in {0, 1}
// One instruction covers 32 bytes of K, whatever the type.
#pragma once
#include "threads.cuh"

// Where a tile with rows of 64 or 128 bytes, starting on 1024, keeps the byte at row * ROW_BYTES + column.
template <int ROW_BYTES> DEVICE u32 swizzle(u32 offset) { return offset ^ (offset >> 3 & (ROW_BYTES - 16)); }

// Stores a warp's 16 rows from `value(i)`, for sum i. `height` and `width` say how much of them exists.
// WHOLE rows start on 16 bytes and have a multiple of 8 columns.
template <int COLUMNS, bool WHOLE, class T, class Value>
DEVICE void store_rows(T* first, i64 pitch, int height, int width, Value value) {
  const int g = lane_index() / 4, t = lane_index() % 4;
  UNROLL for (int h = 0; h < 2; ++h) {
    T* row = first + (g + 8 * h) * pitch;
    const int stored = g + 8 * h < height ? width : 0;
    if constexpr (WHOLE && is_half<T> && COLUMNS % 32 == 0) {
      UNROLL for (int j = 0; j < COLUMNS / 8; j += 4) {
        // A transpose among four lanes gives each of them 16 neighbouring bytes.
        u32 pairs[4];
        UNROLL for (int i = 0; i < 4; ++i)
          pairs[i] = pack_pair<T>(value(4 * (j + i) + 2 * h), value(4 * (j + i) + 2 * h + 1));
        UNROLL for (int distance = 1; distance < 4; distance *= 2) {
          UNROLL
          for (int i = 0; i < 4; ++i)
            if (!(i & distance)) {
              const u32 got = __shfl_xor_sync(~0u, t & distance ? pairs[i] : pairs[i + distance], distance);
              if (t & distance) pairs[i] = got;
              else pairs[i + distance] = got;
            }
        }
        if (8 * (j + t) < stored) *(uint4*)(row + 8 * (j + t)) = {pairs[0], pairs[1], pairs[2], pairs[3]};
      }
    } else {
      UNROLL for (int j = 0; j < COLUMNS / 8; ++j) {
        const int column = 8 * j + 2 * t;
        const auto left = value(4 * j + 2 * h), right = value(4 * j + 2 * h + 1);
        struct alignas(2 * sizeof(T)) Pair {
          T left, right;
        };
        if constexpr (WHOLE) {
          if (column < stored) *(Pair*)(row + column) = {narrow<T>(left), narrow<T>(right)};
        } else {
          if (column < stored) put(row, column, left);
          if (column + 1 < stored) put(row, column + 1, right);
        }
      }
    }
  }
}
