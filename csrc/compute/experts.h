// The work of one rank's experts in a mixture-of-experts layer.
#pragma once

#include <ATen/core/Tensor.h>

namespace flashcomm {

// SiLU-gated experts, numbered from `first`. The scales are defined if the weights are int8.
struct Experts {
  at::Tensor gate_up;        // [E, 2 * I, H]
  at::Tensor gate_up_scale;  // [E, 2 * I]
  at::Tensor down;           // [E, H, I]
  at::Tensor down_scale;     // [E, H]
  int64_t first = 0;
};

// For each row of x, the weighted sum of the results of those of its chosen experts that are here, in fp32.
// `choices` and `weights` are [T, top_k]. The experts compute in `type`. The choices are read on the host.
at::Tensor run_experts(const Experts& experts, const at::Tensor& x, const at::Tensor& x_scale,
                       const at::Tensor& choices, const at::Tensor& weights, at::ScalarType type);

}  // namespace flashcomm
