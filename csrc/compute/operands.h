#pragma once

#include <ATen/core/Tensor.h>

#include "common/rows.h"

namespace flashcomm {

// The residual and the RMS norm that follow a sum.
struct Norm {
  at::Tensor residual = {};
  at::Tensor weight = {};
  double eps = 0;
  double offset = 0;  // is added to the weight
};

// What an op returns.
struct Results {
  at::Tensor out = {};
  at::Tensor residual = {};  // the new residual, for an op with a norm
};

// The checked tensors of a call. Those that it lacks are undefined, and the vectors are contiguous.
struct Operands {
  at::Tensor x = {};
  at::Tensor w = {};
  at::Tensor bias = {};
  at::Tensor x_scale = {};
  at::Tensor w_scale = {};
  at::ScalarType int8_out = at::kBFloat16;
  Norm norm = {};
  // Where a plain all-reduce writes, if not to a new tensor; it may be x. Both are then contiguous, and of any shape.
  at::Tensor out = {};

  bool has_norm() const { return norm.weight.defined(); }
  bool quantized() const { return w_scale.defined(); }
  at::ScalarType out_type() const { return quantized() ? int8_out : x.scalar_type(); }
  at::TensorOptions out_options() const { return x.options().dtype(out_type()); }

  // The operands of the same matmul on other rows, whose scales, if any, start at `scales[first]`.
  Operands with_x(const at::Tensor& rows, const at::Tensor& scales, int64_t first = 0) const {
    return {rows, w, bias, quantized() ? scales.narrow(0, first, rows.size(0)) : at::Tensor(), w_scale, int8_out};
  }
  Operands without_bias() const { return {x, w, {}, x_scale, w_scale, int8_out}; }
  // The operands of one tile of the result. What the tile takes whole is not made a view, which an NZ weight forbids.
  Operands of_tile(const Tile& tile) const {
    const auto part = [](const at::Tensor& whole, int64_t dim, int64_t first, int64_t count) {
      return !whole.defined() || whole.size(dim) == count ? whole : whole.narrow(dim, first, count);
    };
    return {part(x, 0, tile.row, tile.rows),       part(w, 1, tile.col, tile.cols),
            part(bias, 0, tile.col, tile.cols),    part(x_scale, 0, tile.row, tile.rows),
            part(w_scale, 0, tile.col, tile.cols), int8_out};
  }
};

}  // namespace flashcomm
