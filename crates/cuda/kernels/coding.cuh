// How the codes of a token follow from how far it reaches.
#pragma once

// Adding this rounds a small float and leaves the integer in its low bits, faster than a conversion does.
constexpr float ROUNDER = 3 << 22;

struct TokenCoding {
  float scale, zero, gain, offset;

  // `below` and `above` are how far the token reaches either side of zero.
  DEVICE TokenCoding(float below, float above) {
    scale = larger((above + below) * (1.f / 255), SMALLEST_NORMAL);
    const float inverse = __fdividef(1, scale);
    zero = rintf(below * inverse), gain = inverse * (1.f / 255), offset = zero * (1.f / 255);
  }
  // In the low byte.
  DEVICE u32 code(float x) const {
    return __float_as_uint(fmaf(__saturatef(fmaf(x, gain, offset)), 255.f, ROUNDER));
  }
};

DEVICE float fp8_scale(float largest) { return larger(largest / 448, SMALLEST_NORMAL); }
