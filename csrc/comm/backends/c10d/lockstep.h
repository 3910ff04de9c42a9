#pragma once

#include "comm/transport/transport.h"
#include "common/call.h"

namespace flashcomm {

// Keeps ranks in step over a transport that has only collectives. Its methods are those of a Backend.
//
// Failures go on the transport's fault board. The comparison of calls that shm always makes costs a round trip here,
// so it needs FLASHCOMM_CHECK.
class Lockstep {
 public:
  Lockstep(const Transport& transport, at::Device device, bool compares_calls)
      : transport_(transport), device_(device), compares_calls_(compares_calls) {}

  bool compares_calls() const { return compares_calls_; }
  void begin(const Signature& signature, bool compare_now);
  bool has_sent() const { return !transport_.is_dedicated() || transport_.started() != started_before_call_; }
  void skip(uint64_t number, const std::string& error, bool compare_now) const;
  void abort(uint64_t first, const std::string& cause) const;
  void await_aborts() const;

 private:
  struct Report {
    Signature call;
    bool skipped = false;
    char error[199] = {};
  };
  // Throws a GroupFault on all ranks unless all make the same call, or all skip it.
  void compare(const Report& mine) const;

  const Transport& transport_;
  at::Device device_;
  bool compares_calls_;
  uint64_t started_before_call_ = 0;
};

}  // namespace flashcomm
