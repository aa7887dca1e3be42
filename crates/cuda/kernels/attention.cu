// Flash attention in f32, f16 or bf16, on every card from Ampere on. A warp takes SLABS times 16 queries of one head.
// The quantized modes that a card lacks come here with their operands rounded already, and round the weights to
// `Code`: before they are normalised, or after, which takes a first pass for each row's maximum and sum.
#include "ampere.cuh"
#include "softmax.cuh"

enum Rounding { Never, Before, After };
enum Bend { Straight, Tanh, Round };

constexpr int THREADS = 32 * WARPS, QUERY_TILE = 16 * SLABS * WARPS;
// The padding keeps eight rows on different banks.
constexpr int KEY_PITCH = DEPTH * sizeof(T) + 16, VALUE_PITCH = WIDTH * sizeof(T) + 16;

struct Shared {
  u8 q[QUERY_TILE * KEY_PITCH], k[BUFFERS][KEY_TILE * KEY_PITCH], v[BUFFERS][KEY_TILE * VALUE_PITCH];
};
USES_SHARED(Shared);

template <int ROWS, int COLUMNS>
DEVICE void fetch(u8* to, const T* head, i64 stride, int first, int rows, int columns) {
  copy_tile<ROWS, COLUMNS * sizeof(T), THREADS>(
      head + first * stride, stride * sizeof(T), rows - first, columns * sizeof(T),
      [=](int row, int byte) { return shared_address(to) + row * (COLUMNS * sizeof(T) + 16) + byte; });
}

DEVICE void multiply_keys(Scores (&x)[SLABS], const u8* q, const u8* k) {
  UNROLL for (int byte = 0; byte < DEPTH * sizeof(T); byte += 32) {
    const auto at = [&](const u8* tile, int row, int2 corner) {
      return shared_address(tile) + (row + corner.x) * KEY_PITCH + byte + corner.y;
    };
    u32 left[SLABS][4], right[4];
    UNROLL for (int slab = 0; slab < SLABS; ++slab)
      load_matrices(left[slab], at(q, 16 * slab, left_corner()));
    UNROLL for (int key = 0; key < KEY_TILE; key += 16) {
      load_matrices(right, at(k, key, right_corner()));
      UNROLL for (int slab = 0; slab < SLABS; ++slab) {
        mma<T>(x[slab] + key / 2, left[slab], right[0], right[1]);
        mma<T>(x[slab] + key / 2 + 4, left[slab], right[2], right[3]);
      }
    }
  }
}

// Adds the weighted values to `out`. 16-bit weights are summed too, by a product with ones.
template <class E>
DEVICE void multiply_values(float (&out)[SLABS][WIDTH / 2], float (&totals)[SLABS][4], const Scores (&x)[SLABS],
                            const u8* v) {
  if constexpr (is_half<E>) {
    UNROLL for (int key = 0; key < KEY_TILE; key += 16) {
      u32 left[SLABS][4], right[4];
      UNROLL for (int slab = 0; slab < SLABS; ++slab) {
        UNROLL for (int i = 0; i < 4; ++i)
          left[slab][i] = pack_pair<E>(x[slab][key / 2 + 2 * i], x[slab][key / 2 + 2 * i + 1]);
        mma<E>(totals[slab], left[slab], pack_pair<E>(1, 1), pack_pair<E>(1, 1));
      }
      UNROLL for (int column = 0; column < WIDTH; column += 16) {
        load_matrices<true>(right,
                            shared_address(v) + (key + left_corner().x) * VALUE_PITCH + 2 * column + left_corner().y);
        UNROLL for (int slab = 0; slab < SLABS; ++slab) {
          mma<E>(out[slab] + column / 2, left[slab], right[0], right[1]);
          mma<E>(out[slab] + column / 2 + 4, left[slab], right[2], right[3]);
        }
      }
    }
  } else {
    // A lane has the weights of keys 2t and 2t + 1, and passes them off as positions t and t + 4.
    const u8* own = v + lane_index() % 4 * 2 * VALUE_PITCH + lane_index() / 4 * 4;
    UNROLL for (int column = 0; column < WIDTH; column += 8) {
      // Tensor cores round their sums toward zero, which must not add up over a long row.
      float sums[4] = {};
      UNROLL for (int key = 0; key < KEY_TILE; key += 8) {
        const auto weight = [&](int i) { return __float_as_uint(x[0][key / 2 + i]); };
        const u8* at = own + key * VALUE_PITCH + 4 * column;
        mma<E>(sums, {weight(0), weight(2), weight(1), weight(3)}, *(const u32*)at, *(const u32*)(at + VALUE_PITCH));
      }
      UNROLL for (int i = 0; i < 4; ++i)
        out[0][column / 2 + i] += sums[i];
    }
  }
}

DEVICE float bent(const Params& p, float score) {
  return p.bend_factor * (BEND == Tanh ? tanhf(score) : nearest_code<BendCode>(score, p.bend_zero) - p.bend_zero);
}

KERNEL(THREADS, 1) {
  Shared& s = dynamic_shared<Shared>();
  const u32 query_tiles = ceil_div(p.queries, QUERY_TILE), head = blockIdx.x / query_tiles;
  // Under a causal mask the last queries take longest, so they start first.
  const int query_tile = query_tiles - 1 - blockIdx.x % query_tiles;
  const int warp_query = query_tile * QUERY_TILE + warp_index() * 16 * SLABS;
  const T *q = HEAD_OF(q), *k = HEAD_OF(k), *v = HEAD_OF(v);
  const auto* mask = HEAD_OF(mask);
  auto* result = HEAD_OF(out);
  int queries = p.queries, keys = p.keys;
  const auto fetch_tile = [&](int tile, int buffer) {
    fetch<KEY_TILE, DEPTH>(s.k[buffer], k, p.k_stride, tile * KEY_TILE, keys, p.depth);
    fetch<KEY_TILE, WIDTH>(s.v[buffer], v, p.v_stride, tile * KEY_TILE, keys, p.width);
    commit_copies();
  };
  begin();
  if constexpr (HAS(p.starts)) {
    // The sequences are packed, without the padding at their ends.
    const i64 start = get<int>(p.starts, head / p.sequence_heads);
    keys = get<int>(p.starts, head / p.sequence_heads + 1) - start;
    k += start * p.k_stride, v += start * p.v_stride;
    if constexpr (PACKS_QUERIES) queries = keys, q += start * p.q_stride, result += start * p.out_stride;
    if (query_tile * QUERY_TILE >= queries) return;
  }
  fetch<QUERY_TILE, DEPTH>(s.q, q, p.q_stride, query_tile * QUERY_TILE, queries, p.depth);
  fetch_tile(0, 0);
  const Visits visits(p, head, query_tile);

  RunningSoftmax softmax[SLABS];
  float out[SLABS][WIDTH / 2] = {}, totals[SLABS][4] = {};
  const int steps = visits.count * (ROUNDING == After ? 2 : 1);
  int next = visits[0];
  for (int step = 0; step < steps; ++step) {
    const int visit = next, tile = visit & ~MIXED, buffer = step % BUFFERS;
    const bool has_totals = ROUNDING == After && step >= visits.count;
    if (step + 1 < steps) next = visits[ROUNDING == After ? (step + 1) % visits.count : step + 1];
    if (BUFFERS == 1 && step > 0) __syncthreads(), fetch_tile(tile, 0);
    await_copies<0>();
    __syncthreads();
    if (BUFFERS == 2 && step + 1 < steps) fetch_tile(next & ~MIXED, 1 - buffer);

    Scores x[SLABS] = {};
    multiply_keys(x, s.q + warp_index() * 16 * SLABS * KEY_PITCH, s.k[buffer]);
    UNROLL for (int slab = 0; slab < SLABS; ++slab) {
      const Tile own{warp_query + 16 * slab, tile, queries, keys};
      float2 shrink;
      if (is_half<T> && BEND == Straight && p.scale > 0 && !(visit & MIXED) && own.is_full()) {
        shrink = softmax[slab].raise(x[slab], p.scale);
        softmax[slab].weigh_products(x[slab], p.scale, 0);
      } else {
        if constexpr (BEND != Straight) {
          UNROLL
          for (float& score : x[slab])
            score = bent(p, score * p.scale);
        }
        mask_scores(p, x[slab], BEND == Straight ? p.scale : 1.f, mask, own);
        shrink = softmax[slab].raise(x[slab], 1);
        softmax[slab].weigh(x[slab], 0);
      }
      if constexpr (ROUNDING == Before) {
        UNROLL
        for (float& weight : x[slab])
          weight = nearest_code<Code>(weight * p.gain);
      }
      if (has_totals) {
        each_score(own, p.weight_scales_stride, p.weight_scales_step, [&](int i, bool, i64 at) {
          const float scale = get<float>(HEAD_OF(weight_scales), at), share = x[slab][i] / totals[slab][i / 2 % 2 * 2];
          x[slab][i] = (nearest_code<Code>(share / scale, p.weight_zero) - p.weight_zero) * scale;
        });
        continue;
      }
      UNROLL for (int i = 0; i < WIDTH / 2; ++i)
        out[slab][i] *= i / 2 % 2 ? shrink.y : shrink.x;
      totals[slab][0] *= shrink.x, totals[slab][2] *= shrink.y;
      if constexpr (!is_half<T>) {
        float sums[2] = {};
        UNROLL for (int i = 0; i < KEY_TILE / 2; ++i)
          sums[i / 2 % 2] += x[slab][i];
        totals[slab][0] += sum_across<4, 0>(sums[0]), totals[slab][2] += sum_across<4, 0>(sums[1]);
      }
    }
    if (ROUNDING != After || has_totals) multiply_values<T>(out, totals, x, s.v[buffer]);
  }

  UNROLL for (int slab = 0; slab < SLABS; ++slab) {
    const int first_query = warp_query + 16 * slab;
    const float gain = p.code_gain;
    const float inverse[2] = {ROUNDING == After ? gain : gain / totals[slab][0],
                              ROUNDING == After ? gain : gain / totals[slab][2]};
    store_rows<WIDTH, WHOLE>(
        result + first_query * i64(p.out_stride), p.out_stride, queries - first_query, p.width,
        [&](int i) { return defined(out[slab][i] * inverse[i / 2 % 2], totals[slab][i / 2 % 2 * 2]); });
  }
}
