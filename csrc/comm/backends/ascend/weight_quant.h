// The matmul of 16-bit activations and integer weights that have a scale and an offset for each 32 input features.
#pragma once

#include <ATen/core/Tensor.h>

namespace flashcomm::ascend {

// As DeviceKernels::weight_quant_mm.
std::optional<at::Tensor> weight_quant_mm(const at::Tensor& x, const at::Tensor& codes, const at::Tensor& scales);

}  // namespace flashcomm::ascend
