// One rank's share of a matmul that is summed over the ranks.
#pragma once

#include "compute/local_mm.h"

namespace flashcomm {

// float16 ends at 65504, which parts that cancel may pass though their sum does not. So on the CPU they are fp32.
inline at::ScalarType partial_type(const Operands& operands) {
  return operands.x.is_cpu() && operands.out_type() == at::kHalf ? at::kFloat : operands.out_type();
}

// Columns `col` to `col + cols` of x @ w, of that type, followed by zero rows up to `padded_rows`. There is no bias.
inline at::Tensor partial_mm(const Operands& operands, int64_t padded_rows, int64_t col, int64_t cols) {
  const Operands product = operands.without_bias();
  if (partial_type(operands) == operands.out_type()) return padded_mm(product, padded_rows, col, cols);
  const int64_t rows = operands.x.size(0);
  at::Tensor out = new_tensor({padded_rows, cols}, at::kFloat);
  if (rows < padded_rows) out.slice(0, rows).zero_();
  local_mm(product, {0, rows, col, cols}, first_rows(out, rows));
  return out;
}

inline at::Tensor partial_mm(const Operands& operands) {
  return partial_mm(operands, operands.x.size(0), 0, operands.w.size(1));
}

}  // namespace flashcomm
