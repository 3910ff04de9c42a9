#include "compute/norm.h"

#include "compute/cpu.h"
#include "compute/device_kernels.h"
#include "compute/local_mm.h"

namespace flashcomm {
namespace {

Normed composed_norm(const at::Tensor& x, const Norm& norm) {
  const at::Tensor residual = norm.residual.defined() ? x.contiguous().add(norm.residual.contiguous()) : x;
  const at::Tensor wide = residual.to(at::kFloat), weight = norm.weight.to(at::kFloat);
  const at::Tensor factor = wide.mul(wide).mean(-1, /*keepdim=*/true).add(norm.eps).rsqrt();
  const at::Tensor normed = wide.mul(factor).mul(norm.offset == 0 ? weight : weight.add(norm.offset));
  return {.values = normed.to(x.scalar_type()), .residual = residual};
}

Normed best_norm(const at::Tensor& x, const Norm& norm, const NormOptions& options) {
  if (x.is_cpu() && !norm.residual.defined()) return {.values = cpu::rms_norm(x, norm), .residual = x};
  if (x.is_cpu()) {
    Results results = cpu::add_rms_norm(x, norm);
    return {.values = std::move(results.out), .residual = std::move(results.residual)};
  }
  if (x.numel() == 0) return {.values = x.new_empty(x.sizes()), .residual = x.new_empty(x.sizes())};
  if (std::optional<Normed> fused = try_kernel(x.device(), &DeviceKernels::norm, x, norm, options)) return *fused;
  return composed_norm(x, norm);
}

}  // namespace

Results local_add_rms_norm(const at::Tensor& x, const Norm& norm) {
  const Normed normed = local_norm(x, norm);
  return {normed.values, normed.residual};
}

Normed local_norm(const at::Tensor& x, const Norm& norm, const NormOptions& options) {
  Normed normed = best_norm(x, norm, options);
  if (normed.scale.defined()) return normed;
  if (options.bias.defined()) normed.values.add_(options.bias);
  if (options.quantize) std::tie(normed.values, normed.scale) = quantize(normed.values, options.range);
  return normed;
}

}  // namespace flashcomm
