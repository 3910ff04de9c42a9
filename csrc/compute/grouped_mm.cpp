#include "compute/grouped_mm.h"

#include "compute/device_kernels.h"

namespace flashcomm {
namespace {

at::Tensor product_of_group(const Grouped& all, int64_t group, const at::Tensor& rows) {
  const at::Tensor x = all.x.index_select(0, rows), w = all.w[group].t();
  if (!all.w_scale.defined()) return local_mm({.x = x, .w = w});
  const at::Tensor x_scale = all.x_scale.index_select(0, rows), w_scale = all.w_scale[group];
  at::Tensor product = local_mm({x, w, {}, x_scale, w_scale, at::kFloat});
  if (!all.sum_bias.defined()) return product;
  return product.add_(all.sum_bias[group].to(at::kFloat).mul(w_scale).mul(x_scale.unsqueeze(1)));
}

}  // namespace

at::Tensor grouped_mm(const Grouped& operands, at::ScalarType type) {
  const at::Tensor& x = operands.x;
  const std::array sizes{x.size(0), operands.w.size(1)};
  if (x.numel() == 0 || operands.w.numel() == 0) return x.new_zeros(sizes, type);
  if (std::optional<at::Tensor> out = try_kernel(x.device(), &DeviceKernels::grouped_mm, operands, type)) return *out;
  at::Tensor out = x.new_zeros(sizes, type);
  const at::Tensor groups = operands.groups.cpu();
  for (int64_t group = 0; group < operands.w.size(0); ++group) {
    const at::Tensor rows = groups.eq(group).nonzero().flatten().to(x.device());
    if (rows.numel() > 0) out.index_copy_(0, rows, product_of_group(operands, group, rows).to(type));
  }
  return out;
}

}  // namespace flashcomm
