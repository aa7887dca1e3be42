// Block-scaled FP8 flash attention on Hopper, from the codes of hopper_codes.cu. One thread of each block feeds the
// tiles, and each of two warpgroups takes 64 queries.
#include "hopper.cuh"
#include "softmax.cuh"

constexpr int GROUPS = QUERY_TILE / 64, STAGES = 4;
constexpr int QUERY_BLOCK = 128, KEY_BLOCK = 256;  // tokens to a scale

struct Shared {
  u8 q[2][QUERY_TILE * HEAD];
  u8 k[STAGES][KEY_TILE * HEAD];
  u8 v[STAGES][(HEAD + 8) * KEY_TILE];  // eight more channels of ones make the product sum the rounded weights as well
  Ring<2> queries;
  Ring<STAGES> keys;
};
USES_SHARED(Shared);

// One tile of queries. With a mask the last come first, and are dealt to the blocks back and forth, so that causal work
// evens out.
struct Work {
  u32 head;
  int query_tile;

  static DEVICE u32 index(int n) {
    return n * gridDim.x + (MASK_HAS_ROWS && n % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
  }
  static DEVICE bool exists(const Params& p, int n) { return index(n) < p.head_count * ceil_div(p.queries, QUERY_TILE); }
  DEVICE Work(const Params& p, int n) {
    const u32 tiles = ceil_div(p.queries, QUERY_TILE);
    head = MASK_HAS_ROWS ? index(n) % p.head_count : index(n) / tiles;
    query_tile = MASK_HAS_ROWS ? tiles - 1 - index(n) / p.head_count : index(n) % tiles;
  }
};
#define CODED_HEAD(operand) int(offset_of(work.head, p.heads, p.operand##_heads))

// Key tiles run from last to first, so that only the first step can meet the end of the keys.
DEVICE void produce(Shared& s, const Params& p) {
  u32 use = 0;
  for (int n = 0; Work::exists(p, n); ++n) {
    const Work work(p, n);
    const int k_head = CODED_HEAD(k), v_head = CODED_HEAD(v);
    tma_load(s.q[n % 2], p.q, s.queries.fill(n, QUERY_TILE * HEAD), 0, work.query_tile * QUERY_TILE, CODED_HEAD(q));
    const Visits visits(p, work.head, work.query_tile);
    for (int step = visits.count - 1; step >= 0; --step, ++use) {
      const int key = (visits[step] & ~MIXED) * KEY_TILE;
      Barrier& full = s.keys.fill(use, 2 * KEY_TILE * HEAD);
      tma_load(s.k[use % STAGES], p.k, full, 0, key, k_head);
      tma_load(s.v[use % STAGES], p.v, full, key, 0, v_head);
    }
  }
}

using Weights = u32[KEY_TILE / 8];
using Weighted = float[HEAD / 2 + 4];

// One thread's share of two rows of the result.
struct Rows {
  float total[2] = {};
  float out[HEAD / 2] = {};  // in multiples of `unit`
  float unit = 1;            // the latest scale of the values

  // Adds in true f32, since wgmma's own FP8 accumulator is too narrow for long rows.
  DEVICE void add(const Weighted& weighted, float2 shrink, float v_scale) {
    const float convert = __fdividef(unit, v_scale), keep[2] = {shrink.x * convert, shrink.y * convert};
    unit = v_scale;
    UNROLL for (int i = 0; i < HEAD / 2; ++i)
      out[i] = fmaf(out[i], keep[i / 2 % 2], weighted[i]);
    total[0] = fmaf(total[0], shrink.x, weighted[HEAD / 2]);
    total[1] = fmaf(total[1], shrink.y, weighted[HEAD / 2 + 2]);
  }
};

DEVICE void pack_weights(Weights& weights, const Scores& x) {
  UNROLL for (int i = 0; i < KEY_TILE / 8; ++i) {
    const int at = i / 2 * 8 + i % 2 * 2;
    weights[i] = pack_e4m3(x[at], x[at + 1], x[at + 4], x[at + 5]);
  }
}

DEVICE void start_scores(Scores& x, const u8* q, const u8* k) {
  wgmma_begin();
  UNROLL for (int step = 0; step < HEAD / 32; ++step)
    wgmma_keys(x, tile_descriptor<HEAD>(q) + step * K_STEP, tile_descriptor<HEAD>(k) + step * K_STEP, step > 0);
  wgmma_commit();
}

DEVICE void start_values(Weighted& weighted, const Weights& weights, const u8* v) {
  wgmma_begin();
  UNROLL for (int step = 0; step < KEY_TILE / 32; ++step)
    wgmma_values(weighted, weights + 4 * step, tile_descriptor<KEY_TILE>(v) + step * K_STEP, step > 0);
  wgmma_commit();
}

// The warpgroups start their products in turn, so that one's exponentials run under another's products.
struct Turns {
  int group;

  DEVICE void await() const { named_sync(1 + group, 256); }
  DEVICE void pass() const { named_arrive(1 + (group + 1) % GROUPS, 256); }
};

DEVICE void consume(Shared& s, const Params& p) {
  const int warp = warp_index();
  const Turns turns{warp / 4};
  if (turns.group == GROUPS - 1) turns.pass();
  u32 use = 0;
  for (int n = 0; Work::exists(p, n); ++n, ++use) {
    const Work work(p, n);
    const u32 head = work.head;
    const u8* q = s.q[n % 2] + turns.group * 64 * HEAD;
    const int first_query = work.query_tile * QUERY_TILE + warp * 16, key_blocks = ceil_div(p.keys, KEY_BLOCK);
    const float *k_scales = p.k_scales + CODED_HEAD(k) * key_blocks,
                *v_scales = p.v_scales + CODED_HEAD(v) * key_blocks;
    const int q_block =
        CODED_HEAD(q) * ceil_div(p.queries, QUERY_BLOCK) + min(first_query, p.queries - 1) / QUERY_BLOCK;
    const float q_factor = p.q_scales[q_block] * p.scale;
    const Visits visits(p, head, work.query_tile);
    const auto block_of = [](int visit) { return u32(visit & ~MIXED) / (KEY_BLOCK / KEY_TILE); };

    RunningSoftmax softmax;
    const auto weigh = [&](Scores& x, int visit, float factor, bool is_plain) {
      if (!is_plain) mask_scores(p, x, factor, HEAD_OF(mask), {first_query, visit & ~MIXED, p.queries, p.keys});
      const float2 shrink = softmax.raise(x, is_plain ? factor : 1.f);
      if (is_plain) softmax.weigh_products(x, factor, p.log2_gain);
      else softmax.weigh(x, p.log2_gain);
      return shrink;
    };

    Rows rows;
    Weights weights;
    float2 shrink;
    float v_scale;
    {
      const int visit = visits[visits.count - 1];
      const float k_scale = k_scales[block_of(visit)];
      v_scale = v_scales[block_of(visit)];
      Scores x;
      s.queries.await(n);
      s.keys.await(use);
      turns.await();
      start_scores(x, q, s.k[use % STAGES]);
      turns.pass();
      wgmma_wait<0>();
      pin(x);
      shrink = weigh(x, visit, q_factor * k_scale, !(visit & MIXED) && (visit + 1) * KEY_TILE <= p.keys);
      pack_weights(weights, x);
    }

    // Each step starts this tile's scores together with the previous tile's weighted values.
    for (int step = visits.count - 2; step >= 0; --step, ++use) {
      const int visit = visits[step];
      const float k_scale = k_scales[block_of(visit)], next_v_scale = v_scales[block_of(visit)];
      Scores x;
      Weighted weighted;
      s.keys.await(use + 1);
      turns.await();
      start_scores(x, q, s.k[(use + 1) % STAGES]);
      start_values(weighted, weights, s.v[use % STAGES]);
      turns.pass();
      wgmma_wait<1>();
      pin(x);
      const float2 next_shrink = weigh(x, visit, q_factor * k_scale, !HAS(p.mask) || !(visit & MIXED));
      pin(x);
      // This passes at once. It keeps the assembler from moving the wait above the exponentials.
      s.keys.await(use + 1);
      wgmma_wait<0>();
      pin(weighted);
      s.keys.release(use);
      rows.add(weighted, shrink, v_scale);
      pack_weights(weights, x);
      shrink = next_shrink, v_scale = next_v_scale;
    }
    s.queries.release(n);

    Weighted weighted;
    start_values(weighted, weights, s.v[use % STAGES]);
    wgmma_wait<0>();
    pin(weighted);
    s.keys.release(use);
    rows.add(weighted, shrink, v_scale);
    const float unit = rows.unit * p.code_gain;
    const float norm[2] = {__fdividef(unit, rows.total[0]), __fdividef(unit, rows.total[1])};
    store_rows<HEAD, WHOLE>(HEAD_OF(out) + first_query * i64(p.out_stride), p.out_stride, p.queries - first_query,
                            p.width,
                            [&](int i) { return defined(rows.out[i] * norm[i / 2 % 2], rows.total[i / 2 % 2]); });
  }
  if (turns.group == 0) turns.await();
}

// At most one block for each multiprocessor. The scale must be positive.
KERNEL(128 * (GROUPS + 1), 1) {
  Shared& s = dynamic_shared<Shared>();
  allow_next_kernel();
  if (threadIdx.x == 0) {
    prefetch_map(p.q), prefetch_map(p.k), prefetch_map(p.v);
    s.queries.init(4 * GROUPS);
    s.keys.init(4 * GROUPS);
    fence_barrier_init();
  }
  if (threadIdx.x < 8 * KEY_TILE / 4)
    for (auto& stage : s.v) ((u32*)(stage + HEAD * KEY_TILE))[threadIdx.x] = pack_e4m3(1, 1, 1, 1);
  fence_async_proxy();
  __syncthreads();
  await_previous_kernel();

  if (warp_index() >= 4 * GROUPS) {
    shrink_registers<24>();
    if (warp_index() == 4 * GROUPS && is_elected()) produce(s, p);
  } else {
    grow_registers<240>();
    consume(s, p);
  }
}
