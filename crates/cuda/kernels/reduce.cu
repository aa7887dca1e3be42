// Folds the middle axis of [outer, depth, inner] with FOLD, in the type D. A block makes ACROSS neighbouring results.
#include "operations.cuh"
#include "threads.cuh"

KERNEL(256, 1) {
  __shared__ D totals[256];
  begin();
  const u32 result = blockIdx.x * ACROSS + threadIdx.x % ACROSS;
  const i64 first = i64(result / p.inner) * p.outer_stride + result % p.inner;
  D total = NEUTRAL;
  if (result < p.count) {
#pragma unroll 4
    for (int step = threadIdx.x / ACROSS; step < p.depth; step += 256 / ACROSS)
      total = FOLD(total, get<D>(p.x, first + i64(step) * p.inner));
  }
  UNROLL for (int half = 128; half >= ACROSS; half /= 2) {
    if (threadIdx.x >= half && threadIdx.x < 2 * half) totals[threadIdx.x] = total;
    __syncthreads();
    if (threadIdx.x < half) total = FOLD(total, totals[threadIdx.x + half]);
  }
  if (threadIdx.x < ACROSS && result < p.count) put(p.out, result, MEAN ? op_div(total, D(p.depth)) : total);
}
