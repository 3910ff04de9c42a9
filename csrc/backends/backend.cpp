#include "backends/backend.h"

#include "compute/local_mm.h"
#include "compute/norm.h"

namespace flashcomm {

Route Backend::route(const Call& call, const Operands& operands) const {
  if (!has_matmul(call.op))
    return has_norm(call.op) ? norm_route() : Route{.reason = "a plain collective has no matmul to fuse"};
  if (call.fusion == Fusion::kOff) return {.reason = "fusion is off"};
  return choose_route(call, operands);
}

Results Backend::run(const Call& call, const Route& route, const Operands& operands) {
  if (has_norm(call.op)) return reduce_and_norm(call, route, operands);
  if (!gathers(call.op)) return {reduce_by(route, call, operands)};
  if (!has_matmul(call.op)) return {gather(call, operands.x)};
  return {route.fused ? fused_gather(call, route, operands) : unfused_gather(call, operands)};
}

at::Tensor Backend::reduce_by(const Route& route, const Call& call, const Operands& operands) {
  if (!has_matmul(call.op)) return reduce(call, operands);
  return route.fused ? fused_reduce(call, route, operands) : unfused_reduce(call, operands);
}

Results Backend::reduce_and_norm(const Call& call, const Route& route, const Operands& operands) {
  return local_add_rms_norm(reduce_by(route, call, operands), operands.norm);
}

at::Tensor Backend::gather_scales(const Call& call, const Operands& operands) {
  return operands.quantized() ? gather(call, operands.x_scale) : at::Tensor();
}

at::Tensor Backend::unfused_gather(const Call& call, const Operands& operands) {
  const at::Tensor scales = gather_scales(call, operands);
  return local_mm(operands.with_x(gather(call, operands.x), scales));
}

at::Tensor Backend::unfused_reduce(const Call& call, const Operands& operands) {
  return reduce(call, operands.with_product(local_mm(operands.without_bias())));
}

}  // namespace flashcomm
