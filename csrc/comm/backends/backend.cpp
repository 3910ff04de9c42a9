#include "comm/backends/backend.h"

#include "compute/local_mm.h"
#include "compute/norm.h"

namespace flashcomm {
namespace {

bool needs_own_route(const Call& call, Wire wire) {
  return call.deferred || wire != Wire::kExact;
}

}  // namespace

Route Backend::route(const Call& call, const Operands& operands) const {
  const char* obstacle = call.wire == Wire::kExact ? "" : wire_obstacle(call, operands);
  const Wire wire = obstacle == nullptr ? call.wire : Wire::kExact;
  Route route;
  if (!has_matmul(call.op)) {
    route = has_norm(call.op) ? norm_route() : Route{.reason = "a plain collective has no matmul to fuse"};
  } else if (call.fusion == Fusion::kOff) {
    route.reason = "fusion is off";
  } else {
    route = needs_own_route(call, wire) ? own_route(call, operands) : choose_route(call, operands);
  }
  route.wire = wire;
  if (obstacle != nullptr) route.wire_reason = obstacle;
  return route;
}

Route Backend::commit(const Call& call, const Operands& operands, const Signature& signature) {
  const bool is_quantized = call.wire != Wire::kExact && wire_obstacle(call, operands) == nullptr;
  return call.deferred || is_quantized ? route(call, operands) : commit_route(call, operands, signature);
}

Results Backend::run(const Call& call, const Route& route, const Operands& operands) {
  if (operands.has_norm()) return reduce_and_norm(call, route, operands);
  if (!gathers(call.op)) return {reduce_by(route, call, operands)};
  if (!has_matmul(call.op)) return {gather(call, operands.x)};
  return {route.fused ? fused_gather(call, route, operands) : unfused_gather(call, operands)};
}

at::Tensor Backend::reduce_by(const Route& route, const Call& call, const Operands& operands) {
  return needs_own_route(call, route.wire) ? own_reduce(call, route, operands) : plain_reduce(call, route, operands);
}

at::Tensor Backend::plain_reduce(const Call& call, const Route& route, const Operands& operands) {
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

}  // namespace flashcomm
