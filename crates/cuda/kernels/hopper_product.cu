// out = epilogue(a · wᵀ) on Hopper, for 8-bit and 16-bit operands. One thread of each block feeds a ring of stages
// through the copy engine, and one or two warpgroups multiply and store.
//   TEAMS     1: the warpgroups split each tile's rows. 2: they take alternate tiles, so that one's epilogue runs
//             under the other's products.
//   PAIRS     2 for pairs of blocks on neighbouring rows, which share each load of the weights
//   SPLITS    blocks that share one tile, each with a part of K
//   RESIDENT  stages of weights that stay for all of a block's tiles, which then have the same columns; or 0
//   BAND      row tiles that are walked together, so that a wave of blocks reuses the second-level cache
#include "epilogue.cuh"
#include "hopper.cuh"

constexpr int THREADS = 128 * CONSUMERS + (CONSUMERS == 1 ? 32 : 128);
constexpr int TEAM_WARPS = 4 * CONSUMERS / TEAMS;
constexpr int SLABS = TILE_M / (16 * TEAM_WARPS);
constexpr int TILE_K = 128 / sizeof(A);

struct Shared {
  u8 a[STAGES][TILE_M * 128];
  u8 w[RESIDENT ? RESIDENT : STAGES][TILE_N * 128];
  RowWriter<TILE_N>::Buffers out[STAGED ? 4 * CONSUMERS : 1];
  ColumnTerms columns[TEAMS][TILE_N];
  uint4 partial[SPLITS > 1 ? (SPLITS - 1) * TILE_N / 8 : 1][SPLITS > 1 ? 128 : 1];
  Ring<STAGES> ring;
  Barrier turn[TEAMS], gathered;
};
USES_SHARED(Shared);

// The tiles of this block, numbered from 0.
struct Schedule {
  int down, across, steps;

  DEVICE int index(int n) const { return blockIdx.x / (PAIRS * SPLITS) + n * (gridDim.x / (PAIRS * SPLITS)); }
  DEVICE bool has(int n) const { return index(n) < down * across; }
  DEVICE int2 corner(int n) const {
    const u32 band = index(n) / u32(BAND * across), within = index(n) % u32(BAND * across);
    const u32 height = BAND == 1 ? 1 : min(BAND, down - int(band) * BAND);
    return {int(within / height) * TILE_N, int((band * BAND + within % height) * PAIRS + blockIdx.x % PAIRS) * TILE_M};
  }
  DEVICE int depth(int step) const { return (blockIdx.x % SPLITS * steps + step) * TILE_K; }
};

DEVICE void produce(Shared& s, const Params& p, Schedule schedule) {
  const auto fill = [&](u32 use, int step, int column) {
    const bool needs_weights = !RESIDENT || use < schedule.steps;
    Barrier& full = s.ring.fill(use, (TILE_M + (needs_weights ? TILE_N : 0)) * 128);
    if (!needs_weights) return;
    const int share = blockIdx.x % PAIRS * (TILE_N / PAIRS);
    u8* to = s.w[RESIDENT ? step : use % STAGES] + share * 128;
    if constexpr (PAIRS == 1) tma_load(to, p.w, full, schedule.depth(step), column);
    else tma_multicast(to, p.w, full, schedule.depth(step), column + share, 3);
  };
  prefetch_map(p.a);
  // Constant weights are on their way before the previous kernel has ended.
  const int early = CONSTANT_COLUMNS ? min(STAGES, schedule.steps) : 0;
  for (int step = 0; step < early; ++step) fill(step, step, schedule.corner(0).x);
  await_previous_kernel();

  u32 use = 0;
  for (int n = 0; schedule.has(n); ++n) {
    const int2 corner = schedule.corner(n);
    for (int step = 0; step < schedule.steps; ++step, ++use) {
      if (use >= early) fill(use, step, corner.x);
      tma_load(s.a[use % STAGES], p.a, s.ring.full[use % STAGES], schedule.depth(step), corner.y);
    }
  }
}

// Adds up the sums of the blocks that share a tile, in the first of them. True there.
template <class T> DEVICE bool gather(Shared& s, T (&sums)[TILE_N / 2]) {
  const int split = blockIdx.x % SPLITS;
  const u32* words = (const u32*)sums;
  if (split > 0) {
    UNROLL for (int j = 0; j < TILE_N / 8; ++j)
      asm volatile(
          "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%2, %3, %4, %5}, [%1];" ::"r"(
              twin_address(&s.partial[(split - 1) * TILE_N / 8 + j][threadIdx.x], 0)),
          "r"(twin_address(&s.gathered, 0)), "r"(words[4 * j]), "r"(words[4 * j + 1]), "r"(words[4 * j + 2]),
          "r"(words[4 * j + 3])
          : "memory");
    return false;
  }
  s.gathered.wait(0);
  UNROLL for (int j = 0; j < (SPLITS - 1) * TILE_N / 8; ++j) {
    const uint4 four = s.partial[j][threadIdx.x];
    UNROLL for (int i = 0; i < 4; ++i)
      sums[4 * j % (TILE_N / 2) + i] += ((const T*)&four)[i];
  }
  return true;
}

DEVICE void consume(Shared& s, const Params& p, Schedule schedule) {
  const int lane = lane_index(), warp = warp_index();
  const int team = warp / TEAM_WARPS, team_thread = warp % TEAM_WARPS * 32 + lane;
  const int group_row = warp % TEAM_WARPS / 4 * SLABS * 64;
  RowWriter<TILE_N> writer{s.out[STAGED ? warp : 0]};
  if constexpr (!CONSTANT_COLUMNS) await_previous_kernel();

  for (int n = team; schedule.has(n); n += TEAMS) {
    const int2 corner = schedule.corner(n);
    const int warp_row = corner.y + group_row + warp % 4 * 16;
    const auto row_of = [&](int slab, int h) { return min(warp_row + 64 * slab + 8 * h + lane / 4, p.rows - 1); };

    // The epilogue's operands are asked for now, and the products hide their latency.
    constexpr int OWN_COLUMNS = (TILE_N + 32 * TEAM_WARPS - 1) / (32 * TEAM_WARPS);
    const bool has_new_columns = !RESIDENT || n == team;
    ColumnTerms columns[OWN_COLUMNS];
    if (has_new_columns) {
      UNROLL
      for (int i = 0; i < OWN_COLUMNS; ++i) {
        const int column = min(corner.x + team_thread + 32 * TEAM_WARPS * i, p.columns - 1);
        columns[i] = ColumnTerms(p, column, column);
      }
    }
    if (n == team) await_previous_kernel();
    RowTerms rows[SLABS][2];
    UNROLL for (int i = 0; i < 2 * SLABS; ++i)
      rows[i / 2][i % 2] = row_terms(p, row_of(i / 2, i % 2), row_of(i / 2, i % 2));

    // Teams enter the ring in the order of their tiles; otherwise one could be two phases ahead.
    if constexpr (TEAMS == 2) s.turn[team].wait((n - 1) >> 1);

    Sum sums[SLABS][TILE_N / 2];
    u32 use = n * schedule.steps;
    for (int step = 0; step < schedule.steps; ++step, ++use) {
      const u64 a = tile_descriptor<128>(s.a[use % STAGES] + group_row * 128);
      const u64 w = tile_descriptor<128>(s.w[RESIDENT ? step : use % STAGES]);
      s.ring.await(use);
      wgmma_begin();
      UNROLL for (int k = 0; k < 4; ++k) {
        UNROLL
        for (int slab = 0; slab < SLABS; ++slab)
          wgmma(sums[slab], a + slab * (64 * 128 >> 4) + k * K_STEP, w + k * K_STEP, step > 0 || k > 0);
      }
      wgmma_commit();
      wgmma_wait<1>();
      if (step > 0) s.ring.release<PAIRS>(use - 1);
    }
    if (TEAMS == 2 && lane == 0) s.turn[(team + 1) % TEAMS].arrive();

    if (has_new_columns) {
      if (n != team) named_sync(1 + team, 32 * TEAM_WARPS);  // the previous tile's columns are no longer read
      UNROLL for (int i = 0; i < OWN_COLUMNS; ++i)
        if (const int column = team_thread + 32 * TEAM_WARPS * i; column < TILE_N) s.columns[team][column] = columns[i];
      named_sync(1 + team, 32 * TEAM_WARPS);
    }
    wgmma_wait<0>();
    s.ring.release<PAIRS>(use - 1);

    UNROLL for (int slab = 0; slab < SLABS; ++slab) {
      pin(sums[slab]);
      if constexpr (SPLITS > 1)
        if (!gather(s, sums[slab])) return;
      const int slab_row = warp_row + 64 * slab;
      const auto value = [&](int i) {
        const int column = i / 4 * 8 + lane % 4 * 2 + i % 2;
        const auto place = [&] {
          return i64(row_of(slab, i / 2 % 2)) * p.columns + min(corner.x + column, p.columns - 1);
        };
        return finish(p, sums[slab][i], rows[slab][i / 2 % 2], s.columns[team][column], place);
      };
      if constexpr (STAGED) {
        writer.write(p.out_map, corner.x, slab_row,
                     [&](int i) { return pack_pair<Out>(value(2 * i), value(2 * i + 1)); });
      } else {
        auto* out = p.out + i64(slab_row) * p.columns + corner.x;
        store_rows<TILE_N, WHOLE>(out, p.columns, p.rows - slab_row, p.columns - corner.x, value);
      }
    }
  }
  if constexpr (STAGED) writer.finish();
}

// At most one block for each tile and split, in whole clusters.
KERNEL(THREADS, 1) {
  Shared& s = dynamic_shared<Shared>();
  const Schedule schedule{ceil_div(p.rows, TILE_M * PAIRS), ceil_div(p.columns, TILE_N),
                          ceil_div(p.depth, TILE_K * SPLITS)};
  allow_next_kernel();
  if (threadIdx.x == 0) {
    s.ring.init(TEAM_WARPS * PAIRS);
    for (Barrier& turn : s.turn) turn.init(TEAM_WARPS);
    if constexpr (SPLITS > 1) s.gathered.init(1), s.gathered.arrive_expecting(sizeof(s.partial));
    fence_barrier_init();
    if constexpr (STAGED) prefetch_map(p.out_map);
  }
  if constexpr (PAIRS * SPLITS == 1) __syncthreads();
  else cluster_sync();

  if (warp_index() >= 4 * CONSUMERS) {
    if constexpr (CONSUMERS == 2) shrink_registers<24>();
    if (warp_index() == 4 * CONSUMERS && is_elected()) produce(s, p, schedule);
  } else {
    if constexpr (CONSUMERS == 2) grow_registers<240>();
    consume(s, p, schedule);
  }
  if constexpr (PAIRS > 1) cluster_sync();  // a block must outlive its partner's last release
}
