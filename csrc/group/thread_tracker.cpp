#include "group/thread_tracker.h"

#include <algorithm>
#include <chrono>
#include <thread>
#include <utility>

#include "common/host.h"

namespace flashcomm {

int16_t ThreadTracker::record_call(uint64_t number) {
  if (on_main_thread()) return Signature::kMainThread;
  thread_local const std::shared_ptr<void> self = std::make_shared<char>();
  const auto [entry, is_new] = last_call_.try_emplace(self, number);
  if (!is_new)
    return static_cast<int16_t>(std::min<uint64_t>(number - std::exchange(entry->second, number), INT16_MAX));
  std::erase_if(last_call_, [](const auto& other) { return other.first.expired(); });
  return Signature::kNewThread;
}

bool ThreadTracker::wait_until_alone() const {
  using namespace std::chrono_literals;
  // A thread outlives its last call, and even Python's join of it, by a moment.
  const auto deadline = std::chrono::steady_clock::now() + 2s;
  while (std::ranges::count_if(last_call_, [](const auto& worker) { return !worker.first.expired(); }) > 1) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::sleep_for(1ms);
  }
  return true;
}

}  // namespace flashcomm
