// Rounds an attention's operand to `Code` by block and gives the decoded values, as [heads, tokens, pitch].
// A block of threads takes one block of TOKENS by `block_width` elements.
#include "threads.cuh"

KERNEL(THREADS, 1) {
  const u32 across = ceil_div(p.width, p.block_width), down = ceil_div(p.tokens, TOKENS),
            head = blockIdx.x / across / down;
  const int top = blockIdx.x / across % down * TOKENS, left = blockIdx.x % across * p.block_width;
  const int height = min(TOKENS, p.tokens - top), width = min(p.block_width, p.width - left);
  const auto* from = p.x + offset_of(head, p.heads, p.x_heads) + i64(top) * p.x_stride + left;
  const auto value = [&](int i) { return get<float>(from, i64(i / width) * p.x_stride + i % width); };
  begin();
  float largest = 0;
  for (int i = threadIdx.x; i < height * width; i += THREADS) largest = larger(largest, fabsf(value(i)));
  largest = max_across<THREADS, 0>(largest);

  const float gain = p.top / (largest + p.guard);
  const float binade = largest == largest ? __int_as_float(min(__float_as_int(largest) & 0x7f800000, 254 << 23)) : NAN;
  const float scale = POWER_OF_TWO ? larger(binade / p.top, SMALLEST_NORMAL / 2) : 1 / gain;
  for (int i = threadIdx.x; i < height * width; i += THREADS) {
    const float code = nearest_code<Code>(POWER_OF_TWO ? value(i) / scale : __fmul_rn(value(i), gain));
    p.out[(i64(head) * p.tokens + top + i / width) * p.pitch + left + i % width] = code * scale;
  }
}
