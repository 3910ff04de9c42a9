// The work of one rank's experts in a mixture-of-experts layer.
#pragma once

#include <ATen/core/Tensor.h>

namespace flashcomm {

// SiLU-gated experts, numbered from `first`. The scales are defined if the weights are int8. If they are packed,
// each expert's matrix is by itself, and the last dimensions count bytes.
struct Experts {
  at::Tensor gate_up;        // [E, 2 * I, H]
  at::Tensor gate_up_scale;  // [E, 2 * I]
  at::Tensor down;           // [E, H, I]
  at::Tensor down_scale;     // [E, H]
  int64_t first = 0;
  int64_t total = 0;  // how many the router chooses from, on all ranks; 0 if that is not known

  int64_t count() const { return down.size(0); }
};

// Tokens, and where the router has sent them.
struct Routed {
  at::Tensor x;        // [T, H]
  at::Tensor x_scale;  // [T], if x is int8
  at::Tensor choices;  // [T, top_k], as are the weights
  at::Tensor weights;
};

// For each token, the weighted sum of the results of those of its chosen experts that are here, in fp32. The experts
// compute in `type`. The choices are read on the host, unless the device has a grouped matmul or there is no choice.
at::Tensor run_experts(const Experts& experts, const Routed& routed, at::ScalarType type);

}  // namespace flashcomm
