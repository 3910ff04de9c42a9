#include "group/group.h"

#include <c10/core/DeviceGuard.h>

#include "common/fault.h"
#include "common/scalar_names.h"

namespace flashcomm {
namespace {

// The first line of an error.
std::string message_of(const std::exception& error) {
  const auto* torch_error = dynamic_cast<const c10::Error*>(&error);
  const std::string text = torch_error != nullptr ? torch_error->what_without_backtrace() : error.what();
  return text.substr(0, std::min(text.find('\n'), text.find(": <EMPTY MESSAGE>")));  // pybind11's, for Ctrl-C
}

void sign(Signature& signature, const Call& call, const Route& route, const Operands& operands) {
  signature.op = call.op;
  signature.fused = route.fused;
  signature.comm_mode = route.comm_mode;
  signature.chunks = static_cast<uint8_t>(route.fused ? call.chunks : 0);
  signature.wire = route.wire;
  signature.deferred = call.deferred;
  signature.tokens = call.tokens;
  signature.local_rows = call.local_rows;
  signature.cols = call.cols;
  const size_t prefix =
      std::string_view(operands.quantized() ? "int8->" : "").copy(signature.dtype, sizeof signature.dtype);
  name_of(operands.out_type()).copy(signature.dtype + prefix, sizeof signature.dtype - prefix - 1);
}

}  // namespace

// A thread's exclusive use of the group. A mutex would let ranks take their threads in different orders.
class Group::ExclusiveUse {
 public:
  explicit ExclusiveUse(Group& group) : group_(group) {
    if (group_.busy_.exchange(true, std::memory_order_acquire)) {
      const std::string cause = "two threads of rank " + std::to_string(group_.rank()) +
                                " used the group at once; give each thread a group of its own";
      group_.break_with(cause);
      TORCH_CHECK(false, "flashcomm: ", cause);
    }
  }
  ExclusiveUse(const ExclusiveUse&) = delete;
  ExclusiveUse& operator=(const ExclusiveUse&) = delete;
  ~ExclusiveUse() { group_.busy_.store(false, std::memory_order_release); }

 private:
  Group& group_;
};

Backend& Group::backend() {
  if (!choice_.backend && !broken_) set_up();
  check_not_broken();
  return *choice_.backend;
}

void Group::set_up() {
  check_ready_for_set_up(*transport_, device_);
  auto ranks = std::make_unique<Rendezvous>(*transport_, device_);
  try {
    Choice choice = set_up_backend(*ranks, device_);
    {
      const std::scoped_lock lock(mutex_);
      choice_ = std::move(choice);
      if (broken_) choice_.backend->abort(cause_);
    }
    ranks->finish();
  } catch (const std::exception& error) {
    if (ranks->finished()) throw;
    const auto* fault = dynamic_cast<const GroupFault*>(&error);
    const std::string cause =
        fault != nullptr ? fault->cause() : c10::str("rank ", rank(), " failed in set-up: ", message_of(error));
    abandoned_ = std::move(ranks);
    abandoned_->abort(cause);
    break_with(cause);  // for the peers whose set-up is complete
    throw;
  }
}

void Group::check_not_broken() const {
  if (broken_) throw broken_group(cause_);
}

void Group::break_with(const std::string& cause, bool tell_peers) {
  const std::scoped_lock lock(mutex_);
  if (broken_) return;
  cause_ = cause;
  broken_ = true;
  if (tell_peers && choice_.backend) choice_.backend->abort(cause);
}

Results Group::run(c10::function_ref<Call()> check, const Operands& operands) {
  const ExclusiveUse exclusive(*this);
  const c10::DeviceGuard on_device(operands.x.device());
  Backend& backend = this->backend();
  Signature signature{.number = ++calls_};
  signature.thread = threads_.record_call(signature.number);
  if (signature.thread == Signature::kNewThread && !backend.compares_calls() && !threads_.wait_until_alone()) {
    break_with(c10::str("a second worker thread of rank ", rank(), " used the group, and ", backend.name(),
                        " cannot tell whose calls belong together; give each thread a group of its own"));
  }
  check_not_broken();
  Call call;
  Route route;
  try {
    call = check();
    choice_.tuning.apply(call, name_of(operands.x.scalar_type()));
    route = backend.commit(call, operands);
  } catch (...) {
    announce_skip(/*may_wait=*/true);
    throw;
  }

  sign(signature, call, route, operands);
  Results results;
  const auto communicate = [&] {
    if (!call.deferred) backend.finish_all();
    backend.begin(signature);
    results = backend.run(call, route, operands);
  };
  together(communicate, [&] { return describe(signature); });
  return results;
}

void Group::finish(const at::Tensor& sum) {
  const ExclusiveUse exclusive(*this);
  const c10::DeviceGuard on_device(sum.device());
  Backend& backend = this->backend();
  together([&] { backend.finish(sum); }, [] { return "an overlapped sum"; });
}

void Group::together(c10::function_ref<void()> step, c10::function_ref<std::string()> what) {
  try {
    step();
    check_not_broken();  // if another thread came in meanwhile, a peer may have paired this call with that thread's
  } catch (const GroupFault& fault) {
    break_with(fault.cause(), /*tell_peers=*/false);
    throw;
  } catch (const std::exception& error) {
    break_with("rank " + std::to_string(rank()) + " failed in " + what() + ": " + message_of(error));
    throw;
  }
}

void Group::skip(bool may_wait) noexcept {
  if (broken_) return;
  try {
    const ExclusiveUse exclusive(*this);
    ++calls_;
    if (!may_wait && !choice_.backend) return;
    const c10::DeviceGuard on_device(device_);
    backend();
    announce_skip(may_wait);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the caller has the first error to raise
  }
}

void Group::announce_skip(bool may_wait) noexcept {
  try {
    choice_.backend->skip(calls_, may_wait);
  } catch (const GroupFault& fault) {
    break_with(fault.cause(), /*tell_peers=*/false);
  } catch (const std::exception& error) {
    break_with(message_of(error));
  }
}

void Group::leave() {
  const std::scoped_lock lock(mutex_);
  if (choice_.backend) choice_.backend->leave();
}

void Group::warm_up() {
  const ExclusiveUse exclusive(*this);
  const c10::DeviceGuard on_device(device_);
  backend().warm_up();
}

std::string Group::backend_name() const {
  const std::scoped_lock lock(mutex_);
  return choice_.backend ? choice_.backend->name() : preview_backend(*transport_, device_).backend->name();
}

Explanation Group::explain(Call call, const Operands& operands) const {
  const std::scoped_lock lock(mutex_);
  const Choice preview = choice_.backend ? Choice{} : preview_backend(*transport_, device_);
  const Choice& choice = choice_.backend ? choice_ : preview;
  const bool tuned = choice.tuning.apply(call, name_of(operands.x.scalar_type()));
  Route route = choice.backend->route(call, operands);
  if (tuned && route.fused == (call.fusion == Fusion::kOn)) route.reason = "the tuned profile found it the faster";
  return {choice.backend->name(), choice.reason, route};
}

int64_t Group::tuned_fc1_min_tokens() const {
  const std::scoped_lock lock(mutex_);
  const int64_t tuned = choice_.tuning.fc1_min_tokens;
  return tuned == Tuning::kUntuned && choice_.backend && !choice_.backend->gains_from_fc1() ? Tuning::kNoGain : tuned;
}

void Group::retune(Tuning tuning) {
  const ExclusiveUse exclusive(*this);
  backend();
  const std::scoped_lock lock(mutex_);
  choice_.tuning = std::move(tuning);
}

}  // namespace flashcomm
