// An accelerator's own ops, which its back end registers. Without them the work is composed from ATen ops.
#pragma once

#include <array>
#include <optional>

#include "compute/experts.h"
#include "compute/grouped_mm.h"
#include "compute/local_mm.h"
#include "compute/norm.h"
#include "compute/operands.h"

namespace flashcomm {

struct DeviceKernels {
  // Each `takes_` function says whether the next one serves these arguments.
  bool (*takes_quantize)(const at::Tensor& x);
  std::tuple<at::Tensor, at::Tensor> (*quantize)(const at::Tensor& x);
  bool (*takes_int8_mm)(const Operands& operands);
  at::Tensor (*int8_mm)(const Operands& operands);  // without the bias

  // These are given no empty tensor. Each returns nothing, and launches nothing, for arguments that it does not serve.
  std::optional<at::Tensor> (*quantize_statically)(const at::Tensor& x, const InputRange& range);
  // If its result is not int8, it has left the bias and the quantisation to the caller.
  std::optional<Normed> (*norm)(const at::Tensor& x, const Norm& norm, const NormOptions& options);
  std::optional<at::Tensor> (*rotate)(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin);
  std::optional<at::Tensor> (*swiglu)(const at::Tensor& x);
  std::optional<at::Tensor> (*experts)(const Experts& experts, const Routed& tokens, at::ScalarType type);
  std::optional<at::Tensor> (*grouped_mm)(const Grouped& operands, at::ScalarType type);
  // x @ ((codes + scales[1]) * scales[0]).T, where `scales` is [2, N, K / 32] of x's type. The codes are int8 [N, K],
  // or eight to a word of int32 [N, K / 8].
  std::optional<at::Tensor> (*weight_quant_mm)(const at::Tensor& x, const at::Tensor& codes, const at::Tensor& scales);
};

// Null for a type of device that has none. It is set while the library loads.
inline const DeviceKernels*& device_kernels(at::DeviceType type) {
  static std::array<const DeviceKernels*, c10::COMPILE_TIME_MAX_DEVICE_TYPES> registered{};
  return registered.at(static_cast<size_t>(type));
}

// The result of one of the optional kernels of `device`, if it has one that serves the arguments.
template <typename Kernel, typename... Arguments>
auto try_kernel(at::Device device, Kernel DeviceKernels::* kernel, const Arguments&... arguments) {
  const DeviceKernels* kernels = device_kernels(device.type());
  return kernels != nullptr ? (kernels->*kernel)(arguments...) : std::nullopt;
}

}  // namespace flashcomm
