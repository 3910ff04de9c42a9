// What `flashcomm tune` measured for one group, as plain data. profile/profile.h reads it from its file.
#pragma once

#include <cstdint>
#include <vector>

#include "common/call.h"

namespace flashcomm {

struct TunedRoute {
  Op op = Op::kMmAllReduce;
  char dtype[12] = {};
  int64_t k = 0;  // of the whole matmul, over all ranks
  int64_t n = 0;
  int64_t tokens = 0;
  bool fused = false;
  CommMode comm_mode = CommMode::kAuto;
  int32_t chunks = 0;
  Wire wire = Wire::kExact;
};

// What `auto` knows of a group when it decides how a whole prefill runs.
struct Thresholds {
  static constexpr int64_t kUntuned = -1, kNever = INT64_MAX;

  int64_t fc1 = kUntuned;  // the tokens from which each gains
  int64_t overlap = kUntuned;
  int64_t reach = kNever;  // the tokens beyond which those two say nothing
  bool crosses_links = true;
};

struct Tuning {
  int64_t fc1_min_tokens = Thresholds::kUntuned;
  int64_t overlap_min_tokens = Thresholds::kUntuned;
  std::vector<TunedRoute> routes = {};

  // The most tokens of which the measurements tell anything.
  int64_t reach() const;

  // Settles what `call` leaves to auto, by the measurement of its matmul and collective, type, wire and row length that
  // is nearest in size. Returns false if there is none, or if the call is far outside their range.
  bool apply(Call& call, std::string_view dtype) const;
};

}  // namespace flashcomm
