// The int8 wire on an accelerator, from its own ops and with no read-back to the host.
// The format is that of kernels/kernels.h, but for the scales, which are fp32 as the vendors' quantisers give them.
#pragma once

#include <ATen/core/Tensor.h>

#include "common/rows.h"
#include "kernels/kernels.h"

namespace flashcomm::wire {

inline constexpr int64_t kDeviceBlockBytes = kernels::kWireBlock + 2 * sizeof(float);

at::Tensor encode_on_device(const at::Tensor& matrix);
void sum_on_device(const at::Tensor& parts, const at::Tensor& bias, const at::Tensor& out, const Tile& tile);

}  // namespace flashcomm::wire
