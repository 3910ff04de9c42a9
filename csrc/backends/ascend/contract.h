// What Ascend's fused ops accept. torch_npu checks little, and ACLNN's errors may surface on a later call, so the route
// is decided here, before anything is launched.
#pragma once

#include <cstdint>
#include <optional>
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

// What a rank runs on. A group goes by the minimum over its ranks.
struct Platform {
  Chip chip = Chip::kUnknown;
  int64_t toolkit = 0;
  int64_t ops_transformer = 0;
  int64_t hccl_buffer_mb = 0;
  bool all_reduce_takes_mode = false;

  Platform min_with(const Platform& other) const;
};

// All that a route depends on. Every rank must see the same.
struct Request {
  Platform platform = {};
  int64_t ranks = 0;
  Call call = {};
  Type type = Type::kFloat16;
  bool nz_weight = false;
  bool plain_strides = true;  // w is contiguous, or the transpose of a contiguous matrix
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

// Whether a fused route needs the one communicator that the process may use for them.
bool needs_ai_cpu(Chip chip, const Route& route);

}  // namespace flashcomm::ascend
