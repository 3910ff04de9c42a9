#include "compute/halves.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/silu.h>

#include "compute/cpu.h"
#include "compute/device_kernels.h"

namespace flashcomm {

at::Tensor local_gate(const at::Tensor& x, kernels::Activation activation) {
  if (x.is_cpu()) return cpu::gate(x, activation);
  const int64_t half = x.size(1) / 2;
  if (x.numel() == 0) return x.new_empty({x.size(0), half});
  if (activation == kernels::Activation::kGeluTanh) return at::gelu(x.slice(1, 0, half), "tanh").mul(x.slice(1, half));
  if (std::optional<at::Tensor> fused = try_kernel(x.device(), &DeviceKernels::swiglu, x)) return *fused;
  return at::silu(x.slice(1, 0, half)).mul(x.slice(1, half));
}

at::Tensor rotate_on_device(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin) {
  if (x.numel() == 0) return x;
  if (std::optional<at::Tensor> fused = try_kernel(x.device(), &DeviceKernels::rotate, x, cos, sin)) return *fused;
  const int64_t half = x.size(3) / 2;
  return x.mul(cos).add_(at::cat({x.slice(3, half).neg(), x.slice(3, 0, half)}, 3).mul_(sin));
}

}  // namespace flashcomm
