#pragma once

#include "backends/c10d/transport.h"
#include "common/call.h"

namespace flashcomm {

// FLASHCOMM_CHECK: the comparison of calls that shm gets for nothing, at the cost of a round trip before each.
class CallCheck {
 public:
  CallCheck(Transport transport, at::Device device) : transport_(transport), device_(device) {}

  // Throws a GroupFault, on all ranks, unless all are making this call.
  void begin(const Signature& signature);
  // Tells the peers that this rank's call failed, without waiting for them. If theirs all did too, nothing breaks.
  void skip(uint64_t number);

 private:
  struct Report {
    Signature call;
    bool skipped = false;
  };
  static void compare(const std::vector<Report>& reports);

  Transport transport_;
  at::Device device_;
  std::vector<std::function<std::vector<Report>()>> unread_;
};

}  // namespace flashcomm
