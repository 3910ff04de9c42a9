#include "backends/backend.h"

#include "backends/local_mm.h"

namespace flashcomm {

Route Backend::route(const Call& call, const Operands& operands) const {
  if (!has_matmul(call.op)) return {.reason = "a plain collective has no matmul to fuse"};
  if (call.fusion == Fusion::kOff) return {.reason = "fusion is off"};
  return choose_route(call, operands);
}

at::Tensor Backend::run(const Call& call, const Route& route, const Operands& operands) {
  switch (call.op) {
    case Op::kAllReduce:
    case Op::kReduceScatter:
      return reduce(call, operands.x, {});
    case Op::kAllGather:
      return gather(call, operands.x);
    case Op::kAllGatherMm:
      if (route.fused) return fused_gather(call, route, operands);
      return unfused_gather(call, operands);
    default:
      return route.fused ? fused_reduce(call, route, operands) : unfused_reduce(call, operands);
  }
}

at::Tensor Backend::gather_scales(const Call& call, const Operands& operands) {
  return operands.quantized() ? gather(call, operands.x_scale) : at::Tensor();
}

at::Tensor Backend::unfused_gather(const Call& call, const Operands& operands) {
  const at::Tensor scales = gather_scales(call, operands);
  return local_mm(operands.with_x(gather(call, operands.x), scales));
}

at::Tensor Backend::unfused_reduce(const Call& call, const Operands& operands) {
  return reduce(call, local_mm(operands.without_bias()), operands.bias);
}

}  // namespace flashcomm
