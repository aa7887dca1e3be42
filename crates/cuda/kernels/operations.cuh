// The element-wise operators, on f32, f64 and i64. Each has the name of its operator in the graph.
#pragma once

DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

#define UNARY(name, result) \
  template <class D> DEVICE D op_##name(D x) { return result; }
#define BINARY(name, result) \
  template <class D> DEVICE D op_##name(D a, D b) { return result; }

UNARY(none, x)
UNARY(abs, abs(x))
UNARY(ceil, ceil(x))
UNARY(cos, cos(x))
UNARY(erf, erf(x))
UNARY(exp, exp(x))
UNARY(floor, floor(x))
UNARY(gelu, D(0.5) * x * erfc(x * D(-0.7071067811865476)))
UNARY(gelu_tanh, D(0.5) * x * (1 + tanh(D(0.7978845608028654) * (x + D(0.044715) * x * x * x))))
UNARY(is_nan, x != x)
UNARY(log, log(x))
UNARY(neg, -x)
UNARY(not, x == 0)
UNARY(reciprocal, 1 / x)
UNARY(relu, x < 0 ? 0 : x)
UNARY(round, rint(x))
UNARY(sigmoid, 1 / (1 + exp(-x)))
UNARY(silu, x / (1 + exp(-x)))
UNARY(sin, sin(x))
UNARY(sqrt, sqrt(x))
UNARY(tanh, tanh(x))

BINARY(add, a + b)
BINARY(and, a != 0 && b != 0)
BINARY(div, is_real<D> || b != 0 ? a / b : 0)
BINARY(equal, a == b)
BINARY(less, a < b)
BINARY(less_or_equal, a <= b)
BINARY(max, a > b || a != a ? a : b)
BINARY(min, a < b || a != a ? a : b)
BINARY(or, a != 0 || b != 0)
BINARY(pow, b == 2 ? a * a : pow(a, b))
BINARY(sub, a - b)

// Never merged with a following addition, which would round once where the graph rounds twice.
DEVICE f32 op_mul(f32 a, f32 b) {
  return __fmul_rn(a, b);
}
DEVICE f64 op_mul(f64 a, f64 b) { return __dmul_rn(a, b); }
DEVICE i64 op_mul(i64 a, i64 b) { return u64(a) * u64(b); }

DEVICE i64 op_pow(i64 a, i64 b) {
  if (b < 0 || b >> 32) return narrow<i64>(pow(f64(a), f64(b)));
  i64 power = 1;
  for (; b; b >>= 1, a = op_mul(a, a))
    if (b & 1) power = op_mul(power, a);
  return power;
}

// GELU as max(x, 0) - |x|·Φ(-|x|), with a cubic fitted to log2 Φ. It is within 6e-5, for results that are rounded to
// 8 bits.
DEVICE float op_coarse_gelu(float x) {
  const float size = fabsf(x);
  const float log2_tail = fmaf(fmaf(fmaf(-0.0248831116f, size, -0.498829693f), size, -1.12923563f), size, -1.00353461f);
  return fmaf(-size, fast_exp2(log2_tail), fmaxf(x, 0.f));
}

// These two are within a few units of the last place.
DEVICE float op_fast_silu(float x) {
  return __fdividef(x, 1 + fast_exp2(-LOG2_E * x));
}
DEVICE float op_fast_gelu_tanh(float x) {
  return __fdividef(x, 1 + fast_exp2(x * fmaf(x * x, -0.102943240f, -2.30220820f)));
}
