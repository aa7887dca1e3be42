// What the attention kernels share: where a head's operands lie, and the running softmax of two rows of queries.
#pragma once
#include "fragments.cuh"
#include "mask.cuh"
#include "operations.cuh"

#define HEAD_OF(operand) (p.operand + offset_of(head, p.heads, p.operand##_heads))

// The key tiles of one tile of queries.
struct Visits {
  const int* list;
  int count;

  DEVICE Visits(const Params& p, u32 head, int query_tile) {
    list = (const int*)HEAD_OF(visits) + i64(query_tile) * p.visits_stride;
    count = HAS(p.visits) ? list[0] : ceil_div(p.keys, KEY_TILE);
  }
  // With the mark MIXED.
  DEVICE int operator[](int n) const {
    return HAS(Params::visits) ? list[1 + n] : n;
  }
};

// A warp's 16 queries against one tile of keys, with how many of each its sequence has.
struct Tile {
  int first_query, index, queries, keys;

  DEVICE bool is_full() const { return (index + 1) * KEY_TILE <= keys; }
};

// Visits the scores of a tile, each with its element of a matrix that has these strides. Past the last query or key,
// that is some element that exists.
template <class Visit> DEVICE void each_score(Tile tile, i64 row_stride, int column_stride, Visit visit) {
  UNROLL for (int h = 0; h < 2; ++h) {
    const i64 row = min(tile.first_query + lane_index() / 4 + 8 * h, tile.queries - 1) * row_stride;
    UNROLL for (int c = 0; c < KEY_TILE / 4; ++c) {
      const int key = tile.index * KEY_TILE + c / 2 * 8 + lane_index() % 4 * 2 + c % 2;
      visit(c / 2 * 4 + 2 * h + c % 2, key < tile.keys, row + min(key, tile.keys - 1) * column_stride);
    }
  }
}

using Scores = float[KEY_TILE / 2];

// Scales the products, and adds the mask. Keys past the last get no weight.
template <class T> DEVICE void mask_scores(const Params& p, Scores& x, float factor, const T* mask, Tile tile) {
  each_score(tile, MASK_HAS_ROWS ? p.mask_stride : 0, 1, [&](int i, bool exists, i64 at) {
    const float score = __fmul_rn(x[i], factor) + added_by(mask, at);
    x[i] = exists ? score : -INFINITY;
  });
}

// Score i belongs to row i / 2 % 2.
struct RunningSoftmax {
  // Finite, so that a row whose keys so far are all hidden gets weights of 0 and not NaN.
  float top[2] = {-3.4028235e38f, -3.4028235e38f};

  // Takes in scores that are still to be multiplied by a positive factor. Gives how much older sums must shrink.
  DEVICE float2 raise(const Scores& x, float factor) {
    float best[4] = {x[0], x[1], x[2], x[3]}, shrink[2];
    UNROLL for (int i = 4; i < KEY_TILE / 2; ++i)
      best[i % 4] = fmaxf(best[i % 4], x[i]);
    UNROLL for (int h = 0; h < 2; ++h) {
      float highest = fmaxf(best[2 * h], best[2 * h + 1]);
      highest = fmaxf(highest, __shfl_xor_sync(~0u, highest, 1));
      highest = fmaxf(fmaxf(highest, __shfl_xor_sync(~0u, highest, 2)) * factor, top[h]);
      shrink[h] = fast_exp2((top[h] - highest) * LOG2_E);
      top[h] = highest;
    }
    return {shrink[0], shrink[1]};
  }
  // For finished scores, which a mask may have made huge.
  DEVICE void weigh(Scores& x, float log2_gain) const {
    UNROLL for (int i = 0; i < KEY_TILE / 2; ++i)
      x[i] = fast_exp2(fmaf(x[i] - top[i / 2 % 2], LOG2_E, log2_gain));
  }
  // For plain products, with one instruction less for each.
  DEVICE void weigh_products(Scores& x, float factor, float log2_gain) const {
    const float offsets[2] = {fmaf(top[0], -LOG2_E, log2_gain), fmaf(top[1], -LOG2_E, log2_gain)};
    UNROLL for (int i = 0; i < KEY_TILE / 2; ++i)
      x[i] = fast_exp2(fmaf(x[i], factor * LOG2_E, offsets[i / 2 % 2]));
  }
};

// One element of the result, from its row's `total` weight.
DEVICE float defined(float value, float total) {
  return total > 0 ? value : ZERO_UNDEFINED ? 0.f : NAN;
}
