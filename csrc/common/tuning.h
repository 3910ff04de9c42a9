// What `flashcomm tune` measured for one group, as plain data. Python reads the profile's file.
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
};

struct Tuning {
  static constexpr int64_t kUntuned = -1;
  static constexpr int64_t kNoGain = -2;  // untuned, on a back end where FC1 gains nothing

  int64_t fc1_min_tokens = kUntuned;
  std::vector<TunedRoute> routes = {};

  // Settles what `call` leaves to auto, by the measurement of its matmul and collective, type and row length that is
  // nearest in size. Returns whether there was one.
  bool apply(Call& call, std::string_view dtype) const;
};

}  // namespace flashcomm
