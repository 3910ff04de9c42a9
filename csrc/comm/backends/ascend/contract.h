// What Ascend's fused ops accept. torch_npu checks little, and ACLNN's errors may surface on a later call, so the route
// is decided here, before anything is launched.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string_view>

#include "common/call.h"

namespace flashcomm::ascend {

enum class Chip : int32_t { kA2, kA3, kA5, kUnknown };
enum class Type { kFloat16, kBFloat16, kInt8, kOther };

// From aclrtGetSocName's answer, such as "Ascend910B3".
Chip chip_named(std::string_view soc);

// Versions as numbers that compare. Release candidates come before their x.y.0.
constexpr int64_t version(int64_t major, int64_t minor, int64_t patch) {
  return major * 1'000'000 + minor * 1'000 + 100 + patch;
}
constexpr int64_t release_candidate(int64_t major, int64_t minor, int64_t number) {
  return version(major, minor, number - 100);
}
// From text such as "9.1.0" or "8.0.RC2". Toolkits too old to tell their version count as 8.0.RC2.
int64_t parse_version(std::string_view text);

// What joins the devices of a group, from the worst to the best.
enum class Links : int32_t { kNetwork, kPcie, kUnknownInOneHost, kHccsMesh };

// Where a rank's device is. Two ranks mean the same by an index only if they have the same host and view.
struct Location {
  uint64_t host = 0;
  uint64_t view = 0;  // a digest of the list of visible devices
  int32_t device = 0;
};

// The worst link from `rank` to the others. `link_to` is asked about devices that this rank can see.
Links worst_link(std::span<const Location> ranks, size_t rank, const std::function<Links(int32_t device)>& link_to);

// What a rank runs on. A group goes by the minimum over its ranks.
struct Platform {
  Chip chip = Chip::kUnknown;
  int64_t toolkit = 0;
  int64_t ops_transformer = 0;
  int64_t hccl_buffer_mb = 0;
  bool all_reduce_takes_mode = false;
  bool ccu_scheduling = false;     // HCCL_OP_EXPANSION_MODE is CCU_SCHED
  Links links = Links::kHccsMesh;  // until set-up finds out

  Platform min_with(const Platform& other) const;
};

// All that a route depends on. The call's `shard` and the weight's layout are each rank's own, so where `may_fuse`
// holds the ranks must agree on them first.
struct Request {
  Platform platform = {};
  int64_t ranks = 0;
  Call call = {};
  Type type = Type::kFloat16;
  bool nz_weight = false;
  bool plain_strides = true;  // w is contiguous, or the transpose of a contiguous matrix
  bool transposed_weight = true;
  // Another group of one of these ranks has run a fused op on the AI CPU.
  bool ai_cpu_taken = false;
  // The mode of this group's earlier fused all-reduces.
  std::optional<CommMode> all_reduce_mode = {};
};

struct Decision {
  Route route;
  bool refused = false;  // by the contract, and not just by `auto`'s guess at what is faster
};

Decision decide(const Request& request);

// Whether it would be fused with the best shard and layout. Every rank gets the same answer.
bool may_fuse(Request request);

// Whether a fused route needs the one communicator that the process may use for them.
bool needs_ai_cpu(Chip chip, const Route& route);

}  // namespace flashcomm::ascend
