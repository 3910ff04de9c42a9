// A matmul in which each row of x has its own choice among stacked weights.
#pragma once

#include <ATen/core/Tensor.h>

namespace flashcomm {

struct Grouped {
  at::Tensor x;         // [R, K]
  at::Tensor x_scale;   // [R], if x is int8
  at::Tensor groups;    // [R], from 0 to G. A row of group G has no weight, and gives zeros
  at::Tensor w;         // [G, N, K]
  at::Tensor w_scale;   // [G, N], if w is int8
  at::Tensor sum_bias;  // int32 [G, N] or undefined. It joins the integer sum, before the scales and any rounding
};

// [R, N] in `type`. The groups are read on the host, unless the device has a grouped matmul.
at::Tensor grouped_mm(const Grouped& operands, at::ScalarType type);

}  // namespace flashcomm
