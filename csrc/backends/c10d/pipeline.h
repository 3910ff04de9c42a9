#pragma once

#include <deque>
#include <functional>
#include <utility>

#include "transport/transport.h"

namespace flashcomm {

// Collectives in flight, each with the work that follows it. They finish in the order in which they were added and
// never in the order in which they happen to arrive, so all ranks issue the same sequence.
class Pipeline {
 public:
  // `then` may add more.
  void add(Transport::Wait wait, std::function<void()> then) { steps_.emplace_back(std::move(wait), std::move(then)); }

  // Finishes all that is in flight but the newest, which travels while the caller computes the next chunk.
  void advance() {
    for (size_t older = steps_.size(); older > 1; --older) finish_oldest();
  }

  void drain() {
    while (!steps_.empty()) finish_oldest();
  }

 private:
  void finish_oldest() {
    const auto [wait, then] = std::move(steps_.front());
    steps_.pop_front();
    wait();
    then();
  }

  std::deque<std::pair<Transport::Wait, std::function<void()>>> steps_;
};

}  // namespace flashcomm
