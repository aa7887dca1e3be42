// Finds from a mask's values which tiles of keys need no work. That covers padding, causal and windowed masks alike.
// A block makes the list of one tile of queries.
#include "mask.cuh"

KERNEL(THREADS, 1) {
  constexpr int SEEN = 1;
  const int query_tiles = ceil_div(p.queries, QUERY_TILE), key_tiles = ceil_div(p.keys, KEY_TILE);
  const int first = blockIdx.x % query_tiles * QUERY_TILE;
  int *list = p.visits + i64(blockIdx.x) * (key_tiles + 1), *marks = list + 1;
  begin();
  for (int tile = threadIdx.x; tile < key_tiles; tile += THREADS) marks[tile] = 0;
  __syncthreads();
  for (int query = first + threadIdx.x / 32; query < min(first + QUERY_TILE, p.queries); query += THREADS / 32) {
    const auto* row = p.mask + (i64(blockIdx.x / query_tiles) * p.queries + query) * p.keys;
    float highest = -INFINITY;
#pragma unroll 8
    for (int key = lane_index(); key < p.keys; key += 32) highest = larger(highest, added_by(row, key));
    highest = max_across<32, 0>(highest);
    for (int tile = 0; tile < key_tiles; ++tile) {
      int mark = 0;
      UNROLL for (int i = 0; i < KEY_TILE; i += 32) {
        const float added = added_by(row, min(tile * KEY_TILE + i + lane_index(), p.keys - 1));
        mark |= (added - highest < -p.hiding_gap ? 0 : SEEN) | (added != 0 ? MIXED : 0);
      }
      mark = __reduce_or_sync(~0u, mark);
      if (lane_index() == 0 && mark) atomicOr(marks + tile, mark);
    }
  }
  __syncthreads();
  if (threadIdx.x > 0) return;
  int length = 0;
  for (int tile = 0; tile < key_tiles; ++tile)
    if (const int mark = __ldcg(marks + tile); tile == 0 || mark & SEEN) marks[length++] = tile | (mark & MIXED);
  list[0] = length;
}
