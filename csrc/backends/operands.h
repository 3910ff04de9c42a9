#pragma once

#include <ATen/core/Tensor.h>

namespace flashcomm {

// The checked tensors of a call. Those that the op lacks are undefined.
struct Operands {
  at::Tensor x = {};
  at::Tensor w = {};
  at::Tensor bias = {};  // contiguous

  at::TensorOptions out_options() const { return x.options(); }

  // The operands of the same matmul on other rows of x.
  Operands with_x(at::Tensor other) const { return {std::move(other), w, bias}; }
  Operands without_bias() const { return {x, w}; }
};

}  // namespace flashcomm
