// What a product does with its sums: zero points, scales, bias, an activation, the residual and another activation.
#pragma once
#include "operations.cuh"

using Sum = Either<same<A, u8> || same<A, i8>, int, float>;

struct RowTerms {
  float scale;
  int zero, centred_sum;

  RowTerms() = default;
  DEVICE RowTerms(const Params& p, u32 row)
      : scale(get<float>(p.row_scales, row / p.rows_per_scale, 1)),
        zero(get<int>(p.row_zeros, row / p.rows_per_zero)) {}
};

struct alignas(16) ColumnTerms {
  float scale, bias;
  int sum, zero;

  ColumnTerms() = default;
  // `weight_row` counts through all the matrices of the right operand.
  DEVICE ColumnTerms(const Params& p, int column, i64 weight_row)
      : scale(get<float>(p.column_scales, column, 1)),
        bias(get<float>(p.bias, column)),
        sum(get<int>(p.column_sums, weight_row)),
        zero(get<int>(p.column_zeros, weight_row)) {}
};

// `left_row` counts through all the matrices of the left operand.
DEVICE RowTerms row_terms(const Params& p, u32 row, i64 left_row) {
  RowTerms terms(p, row);
  terms.centred_sum = get<int>(p.row_sums, left_row) - p.depth * terms.zero;
  return terms;
}

// `residual_at` is asked for the element's place only if there is a residual.
template <class Place>
DEVICE auto finish(const Params& p, Sum sum, RowTerms row, ColumnTerms column, Place residual_at) {
  if constexpr (HAS(p.row_zeros)) sum -= row.zero * column.sum;
  if constexpr (HAS(p.column_zeros)) sum -= column.zero * row.centred_sum;
  if constexpr (same<decltype(p.out), i32*>) return sum;
  else {
    float y = HAS(p.row_scales) ? float(sum) * row.scale : float(sum);
    y = ACTIVATION(fmaf(y, HAS(p.column_scales) ? column.scale : 1.f, HAS(p.bias) ? column.bias : 0.f));
    if constexpr (HAS(p.residual)) y += get<float>(p.residual, residual_at());
    return LAST_ACTIVATION(y) * (same<decltype(p.out), e4m3*> ? p.code_gain : 1.f);
  }
}
