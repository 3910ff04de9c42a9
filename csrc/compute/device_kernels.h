// An accelerator's own int8 ops, which its back end registers. Without them the work is composed from ATen ops.
#pragma once

#include <array>

#include "compute/operands.h"

namespace flashcomm {

// Each `takes_` function says whether the next one serves these arguments.
struct DeviceKernels {
  bool (*takes_quantize)(const at::Tensor& x);
  std::tuple<at::Tensor, at::Tensor> (*quantize)(const at::Tensor& x);
  bool (*takes_int8_mm)(const Operands& operands);
  at::Tensor (*int8_mm)(const Operands& operands);  // without the bias
};

// Null for a type of device that has none. It is set while the library loads.
inline const DeviceKernels*& device_kernels(at::DeviceType type) {
  static std::array<const DeviceKernels*, c10::COMPILE_TIME_MAX_DEVICE_TYPES> registered{};
  return registered.at(static_cast<size_t>(type));
}

}  // namespace flashcomm
