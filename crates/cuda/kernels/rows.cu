// The per-token family: add up to three rows, which may come from tables; normalise, gate or keep the sum; and end in
// floats, in codes or in both. A row is spread over LANES threads, each of which holds PIECES pieces of it.
#include "coding.cuh"
#include "operations.cuh"
#include "pieces.cuh"

enum NormKind { Layer, Rms, Identity, SiluMul, Softmax };
enum Ending { None, PerToken, Rotated, Symmetric, Fp8, Static };

#define EACH_PIECE UNROLL for (int i = 0; i < (PIECES ? PIECES : p.pieces); ++i)

// In a rotated row, each pair of pieces of four neighbouring threads is one block.
DEVICE int column_of(int piece) {
  const int lane = threadIdx.x % LANES;
  int first = 8 * (ENDING == Rotated ? lane / 4 * 8 + lane % 4 : lane);
  // Hiding its bits makes the compiler reach the other pieces by constant offsets.
  asm("" : "+r"(first));
  return first + 8 * (ENDING == Rotated ? piece / 2 * 2 * LANES + piece % 2 * 4 : piece * LANES);
}

// One thread's share of a row. PIECES is 0 for a row that is too long for registers.
struct Share {
  float* spilled;
  Piece held[PIECES ? PIECES : 1];

  DEVICE Piece& operator[](int piece) { return PIECES ? held[piece] : *(Piece*)(spilled + column_of(piece)); }
};

struct Token {
  const Params& p;
  u32 row;
  // 0 for the threads past the last row, which work on a copy of it and store nothing.
  int stored;

  DEVICE int width() const { return FILLED ? -1 : p.width; }
  DEVICE bool inside(int piece, int e) const { return FILLED || column_of(piece) + (WHOLE ? 0 : e) < p.width; }
  template <class T> DEVICE void store(T* rows, int i, const Piece& piece) const {
    store_piece<WHOLE>(rows + i64(row) * p.width, column_of(i), stored, piece);
  }
};

// A vector with an entry for each column. With few rows, it is fetched while the previous kernel still runs.
template <class T> struct Columns {
  const T* values;
  Piece early[EARLY ? PIECES : 1];

  DEVICE Columns(const Token& token, T* values) : values(values) {
    if constexpr (EARLY && HAS(values)) {
      UNROLL
      for (int i = 0; i < PIECES; ++i)
        load_piece<WHOLE, false>(early[i], values, column_of(i), token.width());
    }
  }
  template <class Combine> DEVICE void apply(const Token& token, int i, Piece& piece, Combine combine) const {
    if constexpr (!same<T, absent>) {
      Piece late;
      if constexpr (!EARLY) load_piece<WHOLE, false>(late, values, column_of(i), token.width());
      EACH_ELEMENT piece[e] = combine(piece[e], EARLY ? early[i][e] : late[e]);
    }
  }
};

// One term's row for a token.
template <class T, bool SCALED> struct Term {
  const T* row;
  float scale, zero;

  DEVICE void read(const Token& token, int i, Piece& piece, int skipped = 0) const {
    load_piece<WHOLE, true>(piece, row + skipped, column_of(i), token.width());
    if constexpr (SCALED) EACH_ELEMENT piece[e] = __fmul_rn(piece[e] - zero, scale);
    if constexpr (!same<T, Sum>) round_piece<Sum>(piece);
  }
  DEVICE void add(const Token& token, int i, Piece& sum) const {
    if constexpr (!same<T, absent>) {
      Piece piece;
      read(token, i, piece);
      EACH_ELEMENT sum[e] += piece[e];
      round_piece<Sum>(sum);
    }
  }
};

// `sizes` has the term's period (0 if it does not repeat), its table's rows, the steps of its scales and zero points,
// and the number of its check.
template <class T, class I, class S, class Z>
DEVICE auto term(const Token& token, T* rows, I* indices, S* scales, Z* zeros, const i64 (&sizes)[5]) {
  i64 row = sizes[0] ? token.row % u32(sizes[0]) : token.row;
  if constexpr (HAS(indices)) row = checked_index(get<i64>(indices, row), sizes[1], (i64*)token.p.fault, sizes[4]);
  return Term<T, HAS(scales)>{rows + row * token.p.width * (KIND == SiluMul ? 2 : 1),
                              get<float>(scales, row * sizes[2]), get<float>(zeros, row * sizes[3])};
}
#define TERM(n) term(token, p.term##n, p.indices##n, p.term_scales##n, p.term_zeros##n, p.term_sizes##n)

// The Hadamard transform of each block of 64, without the factor 1/8 that makes it orthonormal.
DEVICE void rotate(Piece& low, Piece& high) {
  const auto butterfly = [](float& a, float& b) {
    const float sum = a + b;
    b = a - b, a = sum;
  };
  EACH_ELEMENT butterfly(low[e], high[e]);
  UNROLL for (int distance = 1; distance < 8; distance *= 2)
    EACH_ELEMENT
      if (!(e & distance)) butterfly(low[e], low[e + distance]), butterfly(high[e], high[e + distance]);
  UNROLL for (int distance = 1; distance < 4; distance *= 2) {
    const float sign = threadIdx.x & distance ? -1.f : 1.f;
    EACH_ELEMENT {
      low[e] = fmaf(low[e], sign, __shfl_xor_sync(~0u, low[e], distance));
      high[e] = fmaf(high[e], sign, __shfl_xor_sync(~0u, high[e], distance));
    }
  }
}

template <int SITE> DEVICE float largest_of(const Token& token, Share& u) {
  const Params& p = token.p;
  float largest = 0;
  EACH_PIECE
    EACH_ELEMENT
      if (token.inside(i, e)) largest = larger(largest, fabsf(u[i][e]));
  return max_across<LANES, SITE>(largest);
}

template <int SITE, class C, class S> DEVICE void quantize(const Token& token, Share& u, C* codes, S* scales) {
  const Params& p = token.p;
  const bool is_first = token.stored && threadIdx.x % LANES == 0;
  C* row = codes + i64(token.row) * p.width;
  u32 words[8];
  if constexpr (ENDING == Static) {
    const float scale = get<float>(p.given_scale, 0), zero = get<float>(p.given_zero, 0);
    EACH_PIECE {
      EACH_ELEMENT u[i][e] = nearest_code<C>(u[i][e] / scale, zero);
      token.store(codes, i, u[i]);
    }
  } else if constexpr (ENDING == Fp8) {
    const float scale = fp8_scale(largest_of<SITE>(token, u)), gain = __frcp_rn(scale);
    if (is_first) put(scales, token.row, scale);
    EACH_PIECE store_fp8<WHOLE>(row, column_of(i), token.stored, u[i], gain);
  } else if constexpr (ENDING == Symmetric) {
    const float scale = largest_of<SITE>(token, u) / 127, inverse = __frcp_rn(scale);
    if (is_first) put(scales, token.row, scale);
    if (scale > 1e-30f && scale < 1e30f) {
      EACH_PIECE {
        // One correction makes the product with the reciprocal round as the division does.
        EACH_ELEMENT {
          const float guess = u[i][e] * inverse;
          words[e] = __float_as_uint(__fadd_rn(fmaf(fmaf(guess, -scale, u[i][e]), inverse, guess), ROUNDER));
        }
        store_bytes<WHOLE>(row, column_of(i), token.stored, words);
      }
    } else {
      EACH_PIECE {
        EACH_ELEMENT words[e] = scale == 0 ? 0 : max(-127, min(127, __float2int_rn(u[i][e] / scale)));
        store_bytes<WHOLE>(row, column_of(i), token.stored, words);
      }
    }
  } else if constexpr (ENDING != None) {
    EACH_PIECE
      if (ENDING == Rotated && i % 2) rotate(u[i - 1], u[i]);
    float reach[2] = {};
    EACH_PIECE {
      float below = reach[0], above = reach[1];
      EACH_ELEMENT
        if (WHOLE || token.inside(i, e)) below = larger(below, -u[i][e]), above = larger(above, u[i][e]);
      if (token.inside(i, 0)) reach[0] = below, reach[1] = above;
    }
    across<LANES, SITE>(reach, [](float a, float b) { return larger(a, b); });
    const TokenCoding coding(reach[0], reach[1]);
    if (is_first)
      put(scales, token.row, coding.scale * (ENDING == Rotated ? 0.125f : 1.f)), put(p.zeros, token.row, coding.zero);
    EACH_PIECE {
      EACH_ELEMENT words[e] = coding.code(u[i][e]);
      store_bytes<WHOLE>(row, column_of(i), token.stored, words);
    }
  }
}

// What follows the normalised sum. A twin norm has two of these.
template <int SITE, class W, class B, class M, class C, class S> struct Branch {
  Columns<W> weight;
  Columns<B> shift;
  Columns<M> smoothing;
  C* codes;
  S* scales;

  DEVICE void finish(const Token& token, Share& unit, Share& y) const {
    const Params& p = token.p;
    EACH_PIECE {
      EACH_ELEMENT y[i][e] = unit[i][e];
      weight.apply(token, i, y[i], [](float a, float b) { return a * b; });
      shift.apply(token, i, y[i], [](float a, float b) { return a + b; });
      round_piece<Rounding>(y[i]);
      token.store(p.out, i, y[i]), token.store(p.rounded, i, y[i]);
      smoothing.apply(token, i, y[i], [](float a, float b) { return __fmul_rn(a, b); });
    }
    quantize<SITE>(token, y, codes, scales);
  }
};
template <int SITE, class W, class B, class M, class C, class S>
DEVICE auto branch(const Token& token, W* weight, B* shift, M* smoothing, C* codes, S* scales) {
  return Branch<SITE, W, B, M, C, S>{{token, weight}, {token, shift}, {token, smoothing}, codes, scales};
}
#define BRANCH(n) branch<2 + n>(token, p.weight##n, p.shift##n, p.smoothing##n, p.codes##n, p.scales##n)

DEVICE void normalise(const Token& token, Share& x) {
  const Params& p = token.p;
  float centre = 0, total = 0;
  if constexpr (KIND == Layer) {
    EACH_PIECE
      EACH_ELEMENT
        if (token.inside(i, e)) centre += x[i][e];
    centre = sum_across<LANES, 0>(centre) / (FILLED ? LANES * PIECES * 8 : p.width);
  } else if constexpr (KIND == Softmax) {
    centre = -INFINITY;
    EACH_PIECE
      EACH_ELEMENT
        if (token.inside(i, e)) centre = larger(centre, x[i][e]);
    centre = max_across<LANES, 0>(centre);
  }
  EACH_PIECE
    EACH_ELEMENT {
      float& value = x[i][e];
      value = KIND == Softmax ? expf(value - centre) : value - centre;
      if (token.inside(i, e)) total += KIND == Softmax ? value : value * value;
    }
  total = sum_across<LANES, 1>(total);
  const float inverse = KIND == Softmax ? 1 / total : rsqrtf(fmaf(total, p.inverse_width, p.epsilon));
  EACH_PIECE
    EACH_ELEMENT x[i][e] *= inverse;
}

KERNEL(THREADS, BLOCKS) {
  allow_next_kernel();
  const u32 row = blockIdx.x * (THREADS / LANES) + threadIdx.x / LANES;
  const Token token{p, min(row, p.rows - 1), row < p.rows ? p.width : 0};
  const auto first_branch = BRANCH(0);
  const auto second_branch = BRANCH(1);
  await_previous_kernel();

  const i64 spilled = i64(p.pieces) * LANES * 8;
  Share x{(float*)p.spill + row * spilled};
  const auto first = TERM(0);
  const auto second = TERM(1);
  const auto third = TERM(2);
  EACH_PIECE {
    first.read(token, i, x[i]);
    second.add(token, i, x[i]);
    third.add(token, i, x[i]);
    if constexpr (KIND == SiluMul) {
      Piece values;
      first.read(token, i, values, p.width);
      EACH_ELEMENT x[i][e] = op_fast_silu(x[i][e]);
      round_piece<Sum>(x[i]);
      EACH_ELEMENT x[i][e] *= values[e];
      round_piece<Sum>(x[i]);
    }
  }
  EACH_PIECE token.store(p.sum, i, x[i]);
  if constexpr (KIND == Layer || KIND == Rms || KIND == Softmax) normalise(token, x);
  if constexpr (HAS(p.codes1)) {
    Share copy{(float*)p.spill + (p.rows + row) * spilled};
    second_branch.finish(token, x, copy);
  }
  first_branch.finish(token, x, x);
}
