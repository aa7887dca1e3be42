// Eight neighbouring elements of a row, which one thread moves at once.
#pragma once
#include "threads.cuh"

using Piece = float[8];

#define EACH_ELEMENT UNROLL for (int e = 0; e < 8; ++e)

// STREAMED data is read once, and must not push the vectors that every row needs out of the first-level cache.
template <bool STREAMED, int WORDS> DEVICE void load_words(u32 (&words)[WORDS], const void* from) {
  if constexpr (WORDS == 2) *(uint2*)words = *(const uint2*)from;
  else {
    UNROLL
    for (int i = 0; i < WORDS; i += 4) {
      const u32* address = (const u32*)from + i;
      if constexpr (STREAMED && WORDS == 4)
        asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(words[i]), "=r"(words[i + 1]), "=r"(words[i + 2]), "=r"(words[i + 3])
                     : "l"(address));
      else *(uint4*)(words + i) = *(const uint4*)address;
    }
  }
}

// Reads from `column` on. What lies past `width` is not read, and has some value of the row.
// WHOLE rows start on 16 bytes and are made of whole pieces. If every piece is known to exist, their width may be -1.
template <bool WHOLE, bool STREAMED, class T>
DEVICE void load_piece(Piece& piece, const T* row, int column, int width) {
  if constexpr (WHOLE) {
    alignas(16) u32 words[2 * sizeof(T)];
    load_words<STREAMED>(words, row + (width == -1 || column < width ? column : 0));
    EACH_ELEMENT {
      if constexpr (is_half<T>) piece[e] = e % 2 ? unpack_pair<T>(words[e / 2]).y : unpack_pair<T>(words[e / 2]).x;
      else if constexpr (same<T, f32>) piece[e] = __uint_as_float(words[e]);
      else piece[e] = widen(T{u8(words[e / 4] >> e % 4 * 8)});
    }
  } else {
    EACH_ELEMENT piece[e] = get<float>(row, column + e < width ? column + e : 0);
  }
}
template <bool WHOLE, bool STREAMED> DEVICE void load_piece(Piece& piece, const i8* row, int column, int width) {
  load_piece<WHOLE, STREAMED>(piece, (const u8*)row, column, width);
  EACH_ELEMENT piece[e] = piece[e] > 127 ? piece[e] - 256 : piece[e];
}

template <bool WHOLE> DEVICE void store_eight(void* row, int column, int width, uint2 bytes) {
  if constexpr (WHOLE) {
    if (column < width) *(uint2*)((u8*)row + column) = bytes;
  } else {
    EACH_ELEMENT
      if (column + e < width) ((u8*)row)[column + e] = (e < 4 ? bytes.x : bytes.y) >> e % 4 * 8;
  }
}

template <bool WHOLE> DEVICE void store_fp8(void* row, int column, int width, const Piece& piece, float gain) {
  const auto four = [&](int e) {
    return pack_e4m3(piece[e] * gain, piece[e + 1] * gain, piece[e + 2] * gain, piece[e + 3] * gain);
  };
  store_eight<WHOLE>(row, column, width, {four(0), four(4)});
}

// Stores the low byte of each word.
template <bool WHOLE> DEVICE void store_bytes(void* row, int column, int width, const u32 (&words)[8]) {
  const auto four = [&](int e) {
    return __byte_perm(__byte_perm(words[e], words[e + 1], 0x40), __byte_perm(words[e + 2], words[e + 3], 0x40),
                       0x5410);
  };
  store_eight<WHOLE>(row, column, width, {four(0), four(4)});
}

template <bool WHOLE, class T> DEVICE void store_piece(T* row, int column, int width, const Piece& piece) {
  if constexpr (same<T, absent>) {
  } else if constexpr (sizeof(T) == 1) {
    u32 words[8];
    EACH_ELEMENT {
      const T code = narrow<T>(piece[e]);
      words[e] = *(const u8*)&code;
    }
    store_bytes<WHOLE>(row, column, width, words);
  } else if constexpr (!WHOLE) {
    EACH_ELEMENT
      if (column + e < width) put(row, column + e, piece[e]);
  } else if (column < width) {
    const auto pair = [&](int e) { return pack_pair<T>(piece[e], piece[e + 1]); };
    if constexpr (is_half<T>) *(uint4*)(row + column) = {pair(0), pair(2), pair(4), pair(6)};
    else {
      UNROLL
      for (int e = 0; e < 8; e += 4)
        *(float4*)(row + column + e) = {piece[e], piece[e + 1], piece[e + 2], piece[e + 3]};
    }
  }
}

template <class T> DEVICE void round_piece(Piece& piece) {
  if constexpr (is_half<T>) {
    UNROLL
    for (int e = 0; e < 8; e += 2) {
      const float2 pair = unpack_pair<T>(pack_pair<T>(piece[e], piece[e + 1]));
      piece[e] = pair.x, piece[e + 1] = pair.y;
    }
  }
}
