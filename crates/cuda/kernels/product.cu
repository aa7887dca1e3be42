// out = epilogue(a · wᵀ) for batches of matrices whose rows are runs of K, on every card from Ampere on.
// f32 is multiplied by the plain cores, so that it keeps its precision and its special values.
#include "ampere.cuh"
#include "epilogue.cuh"

constexpr int THREADS = 32 * WARPS_M * WARPS_N, SLABS = TILE_M / WARPS_M / 16, COLUMNS = TILE_N / WARPS_N;

struct Shared {
  u8 a[STAGES][TILE_M * 128], w[STAGES][TILE_N * 128];
};
USES_SHARED(Shared);

using Sums = Sum[SLABS][COLUMNS / 2];

// Adds one stage, for the warp whose first rows are `a` and `w`.
template <class T> DEVICE void multiply(Sums& sums, const u8* a, const u8* w) {
  if constexpr (same<T, f32>) {
    const int g = lane_index() / 4, t = lane_index() % 4;
#pragma unroll 2
    for (int byte = 0; byte < 128; byte += 16) {
      const auto four = [&](const u8* tile, int row) {
        return *(const float4*)(tile + swizzle<128>(row * 128 + byte));
      };
      float4 left[2 * SLABS];
      UNROLL for (int r = 0; r < 2 * SLABS; ++r)
        left[r] = four(a, 8 * r + g);
      UNROLL for (int c = 0; c < COLUMNS / 4; ++c) {
        const float4 right = four(w, c / 2 * 8 + 2 * t + c % 2);
        UNROLL for (int r = 0; r < 2 * SLABS; ++r) {
          Sum& sum = sums[r / 2][c / 2 * 4 + r % 2 * 2 + c % 2];
          sum = fmaf(left[r].w, right.w,
                     fmaf(left[r].z, right.z, fmaf(left[r].y, right.y, fmaf(left[r].x, right.x, sum))));
        }
      }
    }
  } else {
    UNROLL for (int byte = 0; byte < 128; byte += 32) {
      const auto at = [&](const u8* tile, int row, int2 corner) {
        return shared_address(tile) + swizzle<128>((row + corner.x) * 128 + byte + corner.y);
      };
      u32 left[SLABS][4], right[4];
      UNROLL for (int slab = 0; slab < SLABS; ++slab)
        load_matrices(left[slab], at(a, 16 * slab, left_corner()));
      UNROLL for (int column = 0; column < COLUMNS; column += 16) {
        load_matrices(right, at(w, column, right_corner()));
        UNROLL for (int slab = 0; slab < SLABS; ++slab) {
          mma<T, W>(sums[slab] + column / 2, left[slab], right[0], right[1]);
          mma<T, W>(sums[slab] + column / 2 + 4, left[slab], right[2], right[3]);
        }
      }
    }
  }
}

KERNEL(THREADS, 1) {
  Shared& s = dynamic_shared<Shared>();
  const u32 across = ceil_div(p.columns, TILE_N), down = ceil_div(p.rows, TILE_M), matrix = blockIdx.x / across / down;
  const int top = blockIdx.x / across % down * TILE_M, left = blockIdx.x % across * TILE_N;
  const int length = p.depth * sizeof(A), steps = ceil_div(length, 128);
  const i64 first_left_row = i64(matrix) * p.rows, first_weight_row = i64(matrix) * p.columns;
  const auto fetch = [&](int step) {
    const auto into = [](const u8* tile) {
      return [=](int row, int byte) { return shared_address(tile) + swizzle<128>(row * 128 + byte); };
    };
    if (step < steps) {
      const u8 *a = (u8*)p.a + (first_left_row + top) * p.a_pitch,
               *w = (u8*)p.w + (first_weight_row + left) * p.w_pitch;
      copy_tile<TILE_M, 128, THREADS>(a + 128 * step, p.a_pitch, p.rows - top, length - 128 * step,
                                      into(s.a[step % STAGES]));
      copy_tile<TILE_N, 128, THREADS>(w + 128 * step, p.w_pitch, p.columns - left, length - 128 * step,
                                      into(s.w[step % STAGES]));
    }
    commit_copies();
  };
  begin();
  UNROLL for (int step = 0; step < STAGES - 1; ++step)
    fetch(step);

  const int warp_row = warp_index() / WARPS_N * SLABS * 16, warp_column = warp_index() % WARPS_N * COLUMNS;
  Sums sums = {};
  for (int step = 0; step < steps; ++step) {
    await_copies<STAGES - 2>();
    __syncthreads();
    fetch(step + STAGES - 1);
    multiply<A>(sums, s.a[step % STAGES] + warp_row * 128, s.w[step % STAGES] + warp_column * 128);
  }

  // A matrix of a batch has rows of its own in the result, and a group of a convolution has columns of its own.
  const int first_row = GROUPED ? 0 : first_left_row, first_column = GROUPED ? first_weight_row : 0;
  const auto column_of = [&](int i) {
    return min(left + warp_column + i / 4 * 8 + lane_index() % 4 * 2 + i % 2, p.columns - 1);
  };
  ColumnTerms columns[COLUMNS / 4];
  UNROLL for (int c = 0; c < COLUMNS / 4; ++c) {
    const int column = column_of(c / 2 * 4 + c % 2);
    columns[c] = ColumnTerms(p, first_column + column, first_weight_row + column);
  }
  UNROLL for (int slab = 0; slab < SLABS; ++slab) {
    const int slab_row = top + warp_row + 16 * slab;
    const auto row_of = [&](int h) { return min(slab_row + lane_index() / 4 + 8 * h, p.rows - 1); };
    RowTerms rows[2];
    UNROLL for (int h = 0; h < 2; ++h)
      rows[h] = row_terms(p, first_row + row_of(h), first_left_row + row_of(h));
    auto* out = p.out + i64(first_row + slab_row) * p.out_pitch + first_column + left + warp_column;
    store_rows<COLUMNS, WHOLE>(out, p.out_pitch, p.rows - slab_row, p.columns - left - warp_column, [&](int i) {
      const auto place = [&] { return i64(first_row + row_of(i / 2 % 2)) * p.out_pitch + first_column + column_of(i); };
      return finish(p, sums[slab][i] * (same<A, e4m3> ? 65536 : 1), rows[i / 2 % 2], columns[i / 4 * 2 + i % 2], place);
    });
  }
}
