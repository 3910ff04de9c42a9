#pragma once

#include "common/call.h"
#include "transport/transport.h"

namespace flashcomm {

// FLASHCOMM_CHECK: the comparison of calls that shm always makes. Here it costs a round trip before each.
class CallCheck {
 public:
  CallCheck(const Transport& transport, at::Device device) : transport_(transport), device_(device) {}

  // Both wait for the peers, and throw a GroupFault on all ranks unless all make the same call, or all skip it.
  void begin(const Signature& signature) const { compare({signature}); }
  void skip(uint64_t number) const { compare({{.number = number}, true}); }

 private:
  struct Report {
    Signature call;
    bool skipped = false;
  };
  void compare(const Report& mine) const;

  const Transport& transport_;
  at::Device device_;
};

}  // namespace flashcomm
