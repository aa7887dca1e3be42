// Makes the e4m3 codes and block scales of an attention's three operands, with their heads padded to HEAD channels.
// A block covers 256 tokens of one head, and a thread 16 tokens by 8 channels.
#include "hopper.cuh"
#include "pieces.cuh"

// 8-bit wgmma cannot transpose, so the values are stored as [heads, HEAD, keys padded to 16]. Of every 16 scores a lane
// holds columns 2t, 2t + 1, 2t + 8 and 2t + 9, but must supply positions 4t to 4t + 3. This order of the keys makes the
// two agree, and the weights need no shuffle.
DEVICE constexpr int key_at(int position) {
  return position / 4 * 2 + position % 2 + position / 2 % 2 * 8;
}

template <int BLOCK, bool TRANSPOSED, class T, int RANK>
DEVICE void encode(u32 index, const T* x, const i64 (&heads)[RANK], const i64 (&strides)[RANK], int stride, int tokens,
                   int width, e4m3* codes, float* scales) {
  const u32 head = index / ceil_div(tokens, 256);
  const int first = index % ceil_div(tokens, 256) * 256 + threadIdx.x / (HEAD / 8) * 16,
            channel = threadIdx.x % (HEAD / 8) * 8;
  x += offset_of(head, heads, strides);
  Piece rows[16];
  UNROLL for (int i = 0; i < 16; ++i)
    load_piece<WHOLE, true>(rows[i], x + i64(min(first + i, tokens - 1)) * stride, channel, width);
  float largest = 0;
  UNROLL for (int i = 0; i < 16; ++i)
    EACH_ELEMENT {
      if (first + i >= tokens || channel + (WHOLE ? 0 : e) >= width) rows[i][e] = 0;
      largest = larger(largest, fabsf(rows[i][e]));
    }
  const float gain = 448.f / (max_across<2 * HEAD * BLOCK / 256, TRANSPOSED>(largest) + 1e-8f);
  if (first >= tokens) return;

  if (first % BLOCK == 0 && channel == 0) scales[i64(head) * ceil_div(tokens, BLOCK) + first / BLOCK] = 1 / gain;
  const auto code = [&](int i, int e) { return rows[i][e] * gain; };
  if constexpr (TRANSPOSED) {
    EACH_ELEMENT {
      const auto four = [&](int at) {
        return pack_e4m3(code(key_at(at), e), code(key_at(at + 1), e), code(key_at(at + 2), e),
                         code(key_at(at + 3), e));
      };
      *(uint4*)(codes + (i64(head) * HEAD + channel + e) * (ceil_div(tokens, 16) * 16) + first) = {four(0), four(4),
                                                                                                   four(8), four(12)};
    }
  } else {
    UNROLL for (int i = 0; i < 16; ++i) {
      const auto four = [&](int e) { return pack_e4m3(code(i, e), code(i, e + 1), code(i, e + 2), code(i, e + 3)); };
      if (first + i < tokens) *(uint2*)(codes + (i64(head) * tokens + first + i) * HEAD + channel) = {four(0), four(4)};
    }
  }
}

#define OPERAND(x) p.x, p.x##_sizes, p.x##_heads, p.x##_stride, p.x##_tokens, p.x##_width, p.x##_codes, p.x##_scales

KERNEL(2 * HEAD, 1) {
  begin();
  const int after_queries = int(blockIdx.x) - p.q_blocks, after_keys = after_queries - p.k_blocks;
  if (after_queries < 0) encode<128, false>(blockIdx.x, OPERAND(q));
  else if (after_keys < 0) encode<256, false>(after_queries, OPERAND(k));
  else encode<256, true>(after_keys, OPERAND(v));
}
