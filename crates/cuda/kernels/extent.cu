// Codes rows that are too long for one block, such as an image or a whole tensor. Each block takes a part of a row.
// The first launch finds how far each part reaches. The second, which has `codes`, puts those together.
#include "coding.cuh"
#include "pieces.cuh"

KERNEL(256, 1) {
  begin();
  const u32 row = blockIdx.x / p.parts, part = blockIdx.x % p.parts;
  const auto each_piece = [&](auto visit) {
#pragma unroll 2
    for (i64 column = (part * 256 + threadIdx.x) * 8; column < p.width; column += p.parts * 256 * 8) {
      Piece piece;
      load_piece<WHOLE, false>(piece, p.x + i64(row) * p.width, column, p.width);
      visit(piece, column);
    }
  };
  float2* reaches = (float2*)p.reaches;
  float reach[2] = {};
  const auto extend = [&](float below, float above) {
    reach[0] = larger(reach[0], below), reach[1] = larger(reach[1], above);
  };
  if constexpr (HAS(p.codes)) {
    for (int i = threadIdx.x; i < p.parts; i += 256) extend(reaches[row * p.parts + i].x, reaches[row * p.parts + i].y);
  } else {
    each_piece([&](Piece& piece, int) {
      EACH_ELEMENT extend(-piece[e], piece[e]);
    });
  }
  across<256, 0>(reach, [](float a, float b) { return larger(a, b); });
  if constexpr (!HAS(p.codes)) {
    if (threadIdx.x == 0) reaches[blockIdx.x] = {reach[0], reach[1]};
    return;
  }

  constexpr bool IS_FP8 = same<decltype(p.codes), e4m3*>;
  TokenCoding coding(reach[0], reach[1]);
  if constexpr (IS_FP8) coding.scale = fp8_scale(larger(reach[0], reach[1])), coding.gain = 1 / coding.scale;
  if constexpr (DYNAMIC) {
    // As ONNX's DynamicQuantizeLinear has it.
    coding.scale = reach[0] + reach[1] == 0 ? 1.f : (reach[0] + reach[1]) / 255;
    coding.zero = nearest_code<u8>(reach[0] / coding.scale);
  }
  if (part == 0 && threadIdx.x == 0) put(p.scales, row, coding.scale), put(p.zeros, row, coding.zero);
  each_piece([&](Piece& piece, int column) {
    auto* codes = p.codes + i64(row) * p.width;
    if constexpr (IS_FP8) return store_fp8<WHOLE>(codes, column, p.width, piece, coding.gain);
    u32 words[8];
    EACH_ELEMENT
      words[e] = DYNAMIC ? narrow<u8>(nearest_code<u8>(piece[e] / coding.scale, coding.zero)) : coding.code(piece[e]);
    store_bytes<WHOLE>(codes, column, p.width, words);
  });
}
