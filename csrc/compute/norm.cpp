#include "compute/norm.h"

#include "compute/cpu.h"

namespace flashcomm {

Results local_add_rms_norm(const at::Tensor& x, const Norm& norm) {
  if (x.is_cpu()) return cpu::add_rms_norm(x, norm);
  if (x.numel() == 0) return {x.new_empty(x.sizes()), x.new_empty(x.sizes())};
  const at::Tensor residual = x.contiguous().add(norm.residual.contiguous()), wide = residual.to(at::kFloat);
  const at::Tensor factor = wide.mul(wide).mean(-1, /*keepdim=*/true).add(norm.eps).rsqrt();
  return {wide.mul(factor).mul(norm.weight.to(at::kFloat)).to(x.scalar_type()), residual};
}

}  // namespace flashcomm
