// torch_npu's own ops for what lies between a decoder layer's matmuls. DeviceKernels states their contract.
#pragma once

#include <optional>

#include "compute/experts.h"
#include "compute/grouped_mm.h"
#include "compute/norm.h"

namespace flashcomm::ascend {

std::optional<at::Tensor> quantize_statically(const at::Tensor& x, const InputRange& range);
std::optional<Normed> fused_norm(const at::Tensor& x, const Norm& norm, const NormOptions& options);
std::optional<at::Tensor> fused_rotate(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin);
std::optional<at::Tensor> fused_swiglu(const at::Tensor& x);
std::optional<at::Tensor> grouped_experts(const Experts& experts, const Routed& tokens, at::ScalarType type);
std::optional<at::Tensor> sorted_grouped_mm(const Grouped& operands, at::ScalarType type);

}  // namespace flashcomm::ascend
