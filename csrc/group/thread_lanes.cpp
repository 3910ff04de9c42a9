#include "group/thread_lanes.h"

#include <algorithm>

#include "common/host.h"

namespace flashcomm {

int ThreadLanes::lane() {
  if (on_main_thread()) return 0;
  thread_local const std::shared_ptr<void> self = std::make_shared<char>();
  auto found = std::ranges::find(workers_, self, &std::weak_ptr<void>::lock);
  if (found == workers_.end()) {
    found = std::ranges::find_if(workers_, &std::weak_ptr<void>::expired);
    if (found == workers_.end()) found = workers_.emplace(found);
    *found = self;
  }
  return static_cast<int>(found - workers_.begin());
}

}  // namespace flashcomm
