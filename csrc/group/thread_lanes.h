#pragma once

#include <memory>
#include <vector>

namespace flashcomm {

// Numbers the threads that use a group, so that one thread's call is not paired with another thread's on a peer.
// The main thread and the first live worker share lane 0: a rank may hand its work to a worker while its peers do not.
// A lane is free again when its thread ends.
class ThreadLanes {
 public:
  // The calling thread's lane. Not thread-safe.
  int lane();

 private:
  std::vector<std::weak_ptr<void>> workers_;
};

}  // namespace flashcomm
