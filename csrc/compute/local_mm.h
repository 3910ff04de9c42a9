// The matmul of one rank, on any device.
#pragma once

#include "common/rows.h"
#include "compute/operands.h"

namespace flashcomm {

at::Tensor new_tensor(at::IntArrayRef sizes, const at::TensorOptions& options);

// Writes one tile of x @ w + bias to `out`, a contiguous matrix of the tile's shape.
void local_mm(const Operands& operands, const Tile& tile, at::Tensor out);

// Columns `col` to `col + cols` of x @ w + bias, followed by zero rows up to `padded_rows`.
at::Tensor padded_mm(const Operands& operands, int64_t padded_rows, int64_t col, int64_t cols);

// x @ w + bias.
inline at::Tensor local_mm(const Operands& operands) {
  return padded_mm(operands, operands.x.size(0), 0, operands.w.size(1));
}

// A matrix as int8, and the fp32 scale of each of its rows.
std::tuple<at::Tensor, at::Tensor> quantize(const at::Tensor& x);

// The one scale and offset of a static W8A8 layer's input, each fp32 [1]. Both are undefined for any other layer.
struct InputRange {
  at::Tensor scale = {};
  at::Tensor offset = {};

  bool defined() const { return scale.defined(); }
};

// The same, but by `range` if it is defined. The rows' scales are then 1, since the weight's include the range's.
std::tuple<at::Tensor, at::Tensor> quantize(const at::Tensor& x, const InputRange& range);

// `x` followed by zero rows up to `rows`, contiguous, in one copy at most.
at::Tensor pad_rows(const at::Tensor& x, int64_t rows);

// `padded` without its pad rows, uncopied, but not as a view of a tensor that the caller never saw.
inline at::Tensor first_rows(const at::Tensor& padded, int64_t rows) {
  return rows == padded.size(0) ? padded : padded.slice(0, 0, rows).detach();
}

}  // namespace flashcomm
