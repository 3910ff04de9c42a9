// Our state for one c10d back end: it sets the back end up at first use, numbers its calls, and lets one in at a time.
//
// A call that fails before any of it has left this rank is skipped: it keeps its number, so peers that make it fail,
// and if none does the group goes on. Any other failure breaks the group, for every rank. Only a request, such as a
// model's forward pass, can start it afresh, because only there is it known that the callers are in step again.
#pragma once

#include <c10/util/FunctionRef.h>

#include <atomic>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "comm/group/setup.h"
#include "common/host.h"

namespace flashcomm {

struct Explanation {
  std::string backend;
  std::string backend_reason;
  Route route;
};

class Group {
 public:
  Group(std::unique_ptr<Transport> transport, at::Device device) : transport_(std::move(transport)), device_(device) {}

  int rank() const { return transport_->rank(); }
  int size() const { return transport_->size(); }

  // `check` checks the arguments and describes the call. It runs in here so that peers learn of its errors.
  Results run(c10::function_ref<Call()> check, const Operands& operands);
  // Waits until `sum`, the result of a deferred call, is complete. Any call that is not deferred does so too.
  void finish(const at::Tensor& sum);
  // Has the next comparison of calls take in these too, as they are now.
  void expect_equal(at::TensorList tensors, int64_t note);
  // Compares the calls that an accelerator has made since the last comparison, and is collective if there are any.
  void compare_calls();

  // Counts a call that failed with `error` before it reached `run`, and tells the peers. That takes a wait for them
  // before set-up, and on an accelerator under FLASHCOMM_CHECK; it is left out there unless it `may_wait`.
  void skip(const std::string& error, bool may_wait = true) noexcept;
  // Starts afresh if the last call failed, and is then collective.
  void begin_request();
  void end_request() { in_request_ = false; }
  // Ends the request on all ranks. The next call starts afresh.
  void abandon_request(const std::string& error, bool may_wait) noexcept;

  // Sets up, and compares the calls so far.
  void warm_up();
  // Not collective.
  std::string backend_name() const;
  Explanation explain(Call call, const Operands& operands) const;
  Thresholds thresholds() const;
  // Replaces the tuning. All ranks must pass the same, between the same two calls.
  void retune(Tuning tuning);
  // For a group whose process group is destroyed: frees the back end, which tells the peers that this rank has left.
  void leave();
  // How many faults the groups of this process have met.
  static uint64_t count_faults() { return faults_; }
  // Tells the ranks that wait for this one if its transport has lost a peer. Any thread may call it.
  void report_lost_peer() const;
  // Whether this process is a fork of the one that made the group. It must then leave the group alone, undestroyed.
  bool is_inherited() const { return forks_ != count_forks(); }

 private:
  class ExclusiveUse;

  Backend& backend();
  void set_up();
  uint64_t count_call();
  uint64_t take_inputs();
  void forget_inputs();
  void start_afresh();
  void rendezvous(c10::function_ref<void(Rendezvous&)> body);
  void connect(Rendezvous& ranks);
  // Runs a step that all ranks take together, so that any error in it breaks the group. `what` names it for the error.
  void together(c10::function_ref<void()> step, c10::function_ref<std::string()> what);
  void skip_last_call(const std::string& error, bool may_wait) noexcept;
  void abort_request(const std::string& error);
  void check_not_broken() const;
  // The peers fail from call `first` on, or learn by themselves if it is empty.
  void break_with(const std::string& cause, std::optional<uint64_t> first);

  static inline std::atomic<uint64_t> faults_ = 0;

  const std::unique_ptr<Transport> transport_;  // first, because the back end and the rendezvous refer to it
  const at::Device device_;
  const int forks_ = count_forks();
  std::atomic<bool> busy_ = false;
  std::atomic<bool> broken_ = false;
  std::atomic<bool> in_request_ = false;

  // These belong to the thread that has exclusive use.
  uint64_t calls_ = 0;
  uint64_t completed_ = 0;        // up to this call, no peer needs anything more of this rank
  uint64_t inputs_ = 0;           // the checksum that the next comparison takes in
  std::vector<at::Tensor> held_;  // more for that checksum, which cannot be read without waiting for the device
  std::string last_error_;        // empty unless the last call was skipped
  bool may_start_afresh_ = false;
  std::unique_ptr<Rendezvous> abandoned_;

  // These are written under the mutex.
  mutable std::mutex mutex_;
  Choice choice_;
  std::string cause_;
};

}  // namespace flashcomm
