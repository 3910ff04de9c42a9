#pragma once

#include <algorithm>
#include <deque>
#include <functional>
#include <utility>

#include "comm/transport/transport.h"

namespace flashcomm {

// Collectives in flight, each with the work that follows it. They finish in the order in which they were added and
// never in the order in which they happen to arrive, so all ranks issue the same sequence.
class Pipeline {
 public:
  // `then` may add more. `result` is the tensor that the step helps to fill.
  void add(at::Tensor result, Transport::Wait wait, std::function<void()> then) {
    steps_.push_back({std::move(result), std::move(wait), std::move(then)});
  }

  // Finishes all that is in flight but the newest, which travels while the caller computes the next chunk.
  void advance() {
    for (size_t older = steps_.size(); older > 1; --older) finish_oldest();
  }

  void finish(const at::Tensor& result) {
    const auto fills_it = [&](const Step& step) { return step.result.is_same(result); };
    while (std::ranges::any_of(steps_, fills_it)) finish_oldest();
  }

  void drain() {
    while (!steps_.empty()) finish_oldest();
  }

 private:
  struct Step {
    at::Tensor result;
    Transport::Wait wait;
    std::function<void()> then;
  };

  void finish_oldest() {
    const Step step = std::move(steps_.front());
    steps_.pop_front();
    step.wait();
    step.then();
  }

  std::deque<Step> steps_;
};

}  // namespace flashcomm
