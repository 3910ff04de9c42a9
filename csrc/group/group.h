#pragma once

#include <c10/util/FunctionRef.h>

#include <atomic>
#include <mutex>
#include <string>

#include "group/setup.h"
#include "group/thread_tracker.h"

namespace flashcomm {

struct Explanation {
  std::string backend;
  std::string backend_reason;
  Route route;
};

// Our state for one c10d back end: sets it up at first use, numbers its calls, and lets one in at a time.
class Group {
 public:
  Group(std::unique_ptr<Transport> transport, at::Device device) : transport_(std::move(transport)), device_(device) {}

  int rank() const { return transport_->rank(); }
  int size() const { return transport_->size(); }

  // `check` checks the arguments and describes the call. It runs in here so that peers learn of its errors.
  Results run(c10::function_ref<Call()> check, const Operands& operands);
  // Waits until `sum`, the result of a deferred call, is complete. Any call that is not deferred does so too.
  void finish(const at::Tensor& sum);
  // Counts a call that failed before it reached `run`, so that no peer pairs with the next, and tells the peers. That
  // takes a wait for them before set-up and under FLASHCOMM_CHECK, and is left out there unless it `may_wait`.
  void skip(bool may_wait = true) noexcept;
  void warm_up();
  // Not collective.
  std::string backend_name() const;
  Explanation explain(Call call, const Operands& operands) const;
  int64_t tuned_fc1_min_tokens() const;
  // Replaces the tuning. All ranks must pass the same, between the same two calls.
  void retune(Tuning tuning);
  // For a group whose process group is destroyed: frees any shared memory, which tells the peers that this rank has
  // left.
  void leave();

 private:
  class ExclusiveUse;

  Backend& backend();
  void set_up();
  // Runs a step that all ranks take together, so that any error in it breaks the group. `what` names it for the error.
  void together(c10::function_ref<void()> step, c10::function_ref<std::string()> what);
  void announce_skip(bool may_wait) noexcept;
  void check_not_broken() const;
  void break_with(const std::string& cause, bool tell_peers = true);

  const std::unique_ptr<Transport> transport_;  // first, because the back end and the rendezvous refer to it
  const at::Device device_;
  std::atomic<bool> busy_ = false;
  std::atomic<bool> broken_ = false;

  // These belong to the thread that has exclusive use.
  ThreadTracker threads_;
  uint64_t calls_ = 0;
  std::unique_ptr<Rendezvous> abandoned_;

  // These are written under the mutex.
  mutable std::mutex mutex_;
  Choice choice_;
  std::string cause_;
};

}  // namespace flashcomm
