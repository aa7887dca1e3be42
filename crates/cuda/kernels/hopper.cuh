// Hopper's barriers, copy engine and warpgroup products.
#pragma once
#include "fragments.cuh"

// Named barriers. Number 0 belongs to __syncthreads.
DEVICE void named_sync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}
DEVICE void named_arrive(int id, int threads) { asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory"); }
DEVICE void cluster_sync() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// Moves registers between warpgroups. Each must be executed by a whole warpgroup.
template <int COUNT> DEVICE void shrink_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> DEVICE void grow_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// Orders this thread's shared-memory stores before later reads by TMA or wgmma.
DEVICE void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// True in one lane of a warp. The compiler then knows that what follows runs once.
DEVICE bool is_elected() {
  u32 elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

// The address of the same place in block `rank` of the cluster.
DEVICE u32 twin_address(const void* pointer, int rank) {
  u32 twin;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(twin) : "r"(shared_address(pointer)), "r"(rank));
  return twin;
}

// ---- mbarrier ----

// A phase ends when `arrivals` arrivals and every announced byte have come in.
struct Barrier {
  u64 state;

  DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals));
  }
  DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
  // Arrives at this barrier's twin in block `rank` of the cluster.
  DEVICE void arrive_at(int rank) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(twin_address(this, rank)) : "memory");
  }
  DEVICE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }
  // Waits for the end of phase number `phase`, counted from 0; -1 passes on a fresh barrier.
  // Only the parity is compared, so a waiter must never be two phases away.
  DEVICE void wait(u32 phase) {
    u32 done;
    do {
      asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
                   : "=r"(done)
                   : "r"(shared_address(this)), "r"(phase & 1)
                   : "memory");
    } while (!done);
  }
};

// Call after the last init and before the block or cluster synchronises.
DEVICE void fence_barrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// The barriers of a ring of SLOTS buffers. Use number `n` of the ring takes slot n % SLOTS.
template <u32 SLOTS> struct Ring {
  Barrier full[SLOTS], empty[SLOTS];

  DEVICE void init(int releases) {
    for (int i = 0; i < SLOTS; ++i) full[i].init(1), empty[i].init(releases);
  }
  // Producer: waits until the slot is free and returns the barrier to hand to the loads.
  DEVICE Barrier& fill(u32 n, int bytes) {
    empty[n % SLOTS].wait(n / SLOTS - 1);
    full[n % SLOTS].arrive_expecting(bytes);
    return full[n % SLOTS];
  }
  DEVICE void await(u32 n) { full[n % SLOTS].wait(n / SLOTS); }
  // Consumer: one release per warp, sent to each block whose producer writes into this slot.
  template <int BLOCKS = 1> DEVICE void release(u32 n) {
    if (lane_index() >= BLOCKS) return;
    if constexpr (BLOCKS == 1) empty[n % SLOTS].arrive();
    else empty[n % SLOTS].arrive_at(lane_index());
  }
};

// ---- TMA. Coordinates count elements, innermost first. One thread issues each copy. ----

DEVICE void prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

// Elements outside the tensor arrive as zeros and still count towards the barrier's bytes.
DEVICE void tma_load(void* to, const TensorMap& map, Barrier& done, int x, int y) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4}], [%2];" ::"r"(shared_address(to)),
      "l"(&map), "r"(shared_address(&done)), "r"(x), "r"(y)
      : "memory");
}
DEVICE void tma_load(void* to, const TensorMap& map, Barrier& done, int x, int y, int z) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5}], [%2];" ::"r"(shared_address(to)),
      "l"(&map), "r"(shared_address(&done)), "r"(x), "r"(y), "r"(z)
      : "memory");
}
// Writes the box, and signals the barrier, at the same offsets in every block of `block_mask`.
DEVICE void tma_multicast(void* to, const TensorMap& map, Barrier& done, int x, int y, u16 block_mask) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%3, %4}], [%2], %5;" ::"r"(shared_address(to)),
      "l"(&map), "r"(shared_address(&done)), "r"(x), "r"(y), "h"(block_mask)
      : "memory");
}
// Elements outside the tensor are dropped.
DEVICE void tma_store(const void* from, const TensorMap& map, int x, int y) {
  asm volatile(
      "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%1, {%2, %3}], [%0];"
      " cp.async.bulk.commit_group;" ::"r"(shared_address(from)),
      "l"(&map), "r"(x), "r"(y)
      : "memory");
}
// Waits until all but this thread's last PENDING stores have read their shared memory.
template <int PENDING> DEVICE void tma_store_wait() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

// ---- wgmma: sums[64, N] (+)= A[64, 32 bytes] · B[N, 32 bytes]ᵀ, by four aligned warps. The host writes a
// function for each shape and type that a kernel needs. ----

template <int ROW_BYTES> DEVICE u64 tile_descriptor(const void* tile) {
  static_assert(ROW_BYTES == 64 || ROW_BYTES == 128);
  constexpr u64 mode = ROW_BYTES == 128 ? 1 : 2;
  constexpr u64 eight_rows = 8 * ROW_BYTES >> 4;  // "stride byte offset"; the leading one is unused
  return mode << 62 | eight_rows << 32 | (shared_address(tile) & 0x3ffff) >> 4;
}

// One wgmma of any kind covers 32 bytes of K. Add this to a descriptor to reach the next 32.
constexpr int K_STEP = 32 >> 4;

DEVICE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// The compiler does not know that wgmma_wait delivers the accumulators. Pin them after it.
template <int COUNT> DEVICE void pin(float (&d)[COUNT]) {
  UNROLL for (int i = 0; i < COUNT; ++i)
    asm volatile("" : "+f"(d[i])::"memory");
}
template <int COUNT> DEVICE void pin(int (&d)[COUNT]) {
  UNROLL for (int i = 0; i < COUNT; ++i)
    asm volatile("" : "+r"(d[i])::"memory");
}

// Sends one warp's 16 accumulator rows to global memory: stmatrix into two alternating swizzled
// buffers, then TMA. Warps do not synchronise with each other. The map's box is [16, CHUNK].
template <int COLUMNS> struct RowWriter {
  static constexpr int CHUNK = COLUMNS % 64 ? 32 : 64, ROW_BYTES = 2 * CHUNK;
  using Buffers = u8[2][16 * ROW_BYTES];

  Buffers& buffers;
  u32 chunks_sent = 0;

  // pair(i) gives the packed 16-bit results for accumulators 2i and 2i + 1.
  template <class Pair> DEVICE void write(const TensorMap& map, int column, int row, Pair pair) {
    const int lane = lane_index();
    UNROLL for (int first = 0; first < COLUMNS; first += CHUNK) {
      u32 v[CHUNK / 4];
      UNROLL for (int i = 0; i < CHUNK / 4; ++i)
        v[i] = pair(first / 4 + i);
      u8* buffer = buffers[chunks_sent++ % 2];
      if (lane == 0) tma_store_wait<1>();
      __syncwarp();
      UNROLL for (int i = 0; i < CHUNK / 16; ++i) {
        const u32 offset = swizzle<ROW_BYTES>(lane % 16 * ROW_BYTES + 32 * i + lane / 16 * 16);
        asm volatile(
            "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(buffer) + offset),
            "r"(v[4 * i]), "r"(v[4 * i + 1]), "r"(v[4 * i + 2]), "r"(v[4 * i + 3])
            : "memory");
      }
      fence_async_proxy();
      __syncwarp();
      if (lane == 0) tma_store(buffer, map, column + first, row);
    }
  }
  // Shared memory must outlive the stores that read it.
  DEVICE void finish() {
    if (lane_index() == 0) tma_store_wait<0>();
  }
};
