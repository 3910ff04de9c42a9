#include "common/tuning.h"

#include <algorithm>
#include <utility>

namespace flashcomm {
namespace {

// A measurement holds for sizes within this factor of it, and between two measurements.
constexpr int64_t kStretch = 2;

double ratio(int64_t a, int64_t b) {
  return static_cast<double>(std::max({a, b, int64_t{1}})) / static_cast<double>(std::max<int64_t>(std::min(a, b), 1));
}

}  // namespace

int64_t Tuning::reach() const {
  if (routes.empty()) return Thresholds::kNever;
  return kStretch * std::min(std::ranges::max(routes, {}, &TunedRoute::tokens).tokens, Thresholds::kNever / kStretch);
}

bool Tuning::apply(Call& call, std::string_view dtype) const {
  if (call.fusion != Fusion::kAuto) return false;
  const TunedRoute* nearest = nullptr;
  std::pair<double, double> min_distance;
  bool has_smaller = false, has_larger = false;
  for (const TunedRoute& route : routes) {
    const auto [cols, sharded] = gathers(call.op) ? std::pair(route.k, route.n) : std::pair(route.n, route.k);
    const bool same_work = has_matmul(call.op) && traits_of(route.op).collective == traits_of(call.op).collective;
    if (!same_work || cols != call.cols || route.dtype != dtype || route.wire != call.wire) continue;
    const std::pair distance(call.all_shards > 0 ? ratio(sharded, call.all_shards) : 1,
                             ratio(route.tokens, call.tokens));
    if (distance.first > kStretch) continue;
    has_smaller |= route.tokens <= call.tokens || distance.second <= kStretch;
    has_larger |= route.tokens >= call.tokens || distance.second <= kStretch;
    if (nearest == nullptr || distance < min_distance) nearest = &route, min_distance = distance;
  }
  if (nearest == nullptr || !has_smaller || !has_larger) return false;
  call.fusion = nearest->fused ? Fusion::kOn : Fusion::kOff;
  call.chunks = nearest->chunks;
  if (call.comm_mode == CommMode::kAuto) call.comm_mode = nearest->comm_mode;
  return true;
}

}  // namespace flashcomm
