#pragma once

#include <cstdint>
#include <map>
#include <memory>

#include "common/call.h"

namespace flashcomm {

// Tells how a group's calls pass between threads, so that ranks can see when they interleave their threads differently.
// Thread ids mean nothing to another process, but "the thread that made the last call but one" does.
class ThreadTracker {
 public:
  // Notes that the calling thread makes call `number`, and returns its Signature::thread. Not thread-safe.
  int16_t record_call(uint64_t number);
  // Whether the worker that last called `record_call` is the only one alive, after a short wait for the others to end.
  bool wait_until_alone() const;

 private:
  std::map<std::weak_ptr<void>, uint64_t, std::owner_less<>> last_call_;
};

}  // namespace flashcomm
