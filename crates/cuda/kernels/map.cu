// Element-wise work and data movement. `COMPUTE` leaves a `value` of type D, from operands that are read by stride.
#include "operations.cuh"
#include "threads.cuh"

#define AT(operand) offset_of(position, p.sizes, p.operand##_strides)
#define READ(operand) get<D>(p.operand, AT(operand))

KERNEL(256, 1) {
  begin();
  const auto position_of = [](int i) { return (blockIdx.x * EACH + i) * 256 + threadIdx.x; };
  // Every load comes before any store, so that they are in flight together.
  D values[EACH];
  UNROLL for (int i = 0; i < EACH; ++i) {
    const u32 position = min(position_of(i), p.count - 1);
    D value, saved;
    COMPUTE;
    values[i] = value;
  }
  UNROLL for (int i = 0; i < EACH; ++i)
    if (const u32 position = position_of(i); position < p.count) put(p.out, AT(out), values[i]);
}
