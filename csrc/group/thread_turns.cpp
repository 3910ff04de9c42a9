#include "group/thread_turns.h"

#include <algorithm>
#include <utility>

#include "common/host.h"

namespace flashcomm {

int16_t ThreadTurns::take(uint64_t number) {
  if (on_main_thread()) return Signature::kMainThread;
  thread_local const std::shared_ptr<void> self = std::make_shared<char>();
  const auto [entry, is_new] = last_call_.try_emplace(self, number);
  if (!is_new)
    return static_cast<int16_t>(std::min<uint64_t>(number - std::exchange(entry->second, number), INT16_MAX));
  std::erase_if(last_call_, [](const auto& other) { return other.first.expired(); });
  return Signature::kNewThread;
}

}  // namespace flashcomm
