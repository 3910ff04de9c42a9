#include "comm/group/group.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>

#include <bit>

#include "common/digest.h"
#include "common/fault.h"
#include "common/scalar_names.h"
#include "compute/digest.h"

namespace flashcomm {
namespace {

// The first line of an error.
std::string message_of(const std::exception& error) {
  const auto* torch_error = dynamic_cast<const c10::Error*>(&error);
  const std::string text = torch_error != nullptr ? torch_error->what_without_backtrace() : error.what();
  return text.substr(0, std::min(text.find('\n'), text.find(": <EMPTY MESSAGE>")));  // pybind11's, for Ctrl-C
}

void sign_route(Signature& signature, const Call& call, const Route& route) {
  signature.fused = route.fused;
  signature.comm_mode = route.comm_mode;
  signature.chunks = static_cast<uint8_t>(route.fused ? call.chunks : 0);
  signature.wire = route.wire;
}

void sign(Signature& signature, const Call& call, const Operands& operands) {
  signature.op = call.op;
  signature.deferred = call.deferred;
  signature.bias = !gathers(call.op) && operands.bias.defined();
  signature.tokens = call.tokens;
  signature.local_rows = call.local_rows;
  signature.cols = call.cols;
  const size_t prefix =
      std::string_view(operands.quantized() ? "int8->" : "").copy(signature.dtype, sizeof signature.dtype);
  name_of(operands.out_type()).copy(signature.dtype + prefix, sizeof signature.dtype - prefix - 1);
}

// The operands that every rank holds whole. They are read at each call, since torch does not count every write.
uint64_t digest_of_shared(const Call& call, const Operands& operands, uint64_t digest) {
  if (!gathers(call.op)) digest = digest_of(operands.bias, digest);
  if (!has_norm(call.op)) return digest;
  digest = mix_digest(digest, std::bit_cast<uint64_t>(operands.norm.eps));
  return call.norm_is_compared ? digest : digest_of(operands.norm.residual, digest_of(operands.norm.weight, digest));
}

// An accelerator's call that is compared later leaves these until then. A prompt's residual is too large to hold.
void hold_shared(const Operands& operands, std::vector<at::Tensor>& held) {
  constexpr int64_t kMostHeld = 1 << 16;  // values
  const at::Tensor residual = operands.norm.residual.detach();
  held.push_back(operands.norm.weight.detach().clone());
  if (operands.bias.defined()) held.push_back(operands.bias.detach().clone());
  if (residual.numel() <= kMostHeld || residual.dim() < 2) return held.push_back(residual.clone());
  for (const int64_t dim : {-1, -2}) held.push_back(residual.sum(dim, /*keepdim=*/false, at::kFloat));
}

}  // namespace

// A thread's exclusive use of the group. A mutex would let ranks take their threads in different orders.
class Group::ExclusiveUse {
 public:
  explicit ExclusiveUse(Group& group) : group_(group) {
    TORCH_CHECK(!group_.is_inherited(), "flashcomm: this process is a fork of rank ", group_.rank(),
                ", and cannot use its groups; make the call in the parent");
    if (group_.busy_.exchange(true, std::memory_order_acquire)) {
      const std::string cause = "two threads of rank " + std::to_string(group_.rank()) +
                                " used the group at once; give each thread a group of its own";
      group_.break_with(cause, /*first=*/0);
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
  if (broken_ && may_start_afresh_) start_afresh();
  if (!choice_.backend && !broken_) set_up();
  check_not_broken();
  return *choice_.backend;
}

void Group::set_up() {
  check_ready_for_set_up(*transport_, device_);
  rendezvous([&](Rendezvous& ranks) { connect(ranks); });
  // A back end that compares the next call will see that the numbers differ.
  if (!last_error_.empty() && !choice_.backend->compares_next_call()) skip_last_call(last_error_, /*may_wait=*/false);
}

void Group::start_afresh() {
  if (abandoned_) return;
  check_ready_for_set_up(*transport_, device_);
  const std::string cause = cause_;
  std::vector<uint64_t> inputs;
  try {
    if (choice_.backend) choice_.backend->await_aborts();
    rendezvous([&](Rendezvous& ranks) {
      inputs = ranks.all_gather_value(inputs_);  // after this, no rank is still in the old back end
      Choice old;
      {
        const std::scoped_lock lock(mutex_);
        std::swap(old, choice_);
        broken_ = may_start_afresh_ = false;
      }
      old.backend.reset();
      old.transport.reset();
      calls_ = completed_ = 0;
      held_.clear();
      last_error_.clear();
      connect(ranks);
      const std::scoped_lock lock(mutex_);
      choice_.tuning = std::move(old.tuning);
    });
  } catch (const GroupFault& fault) {
    ++faults_;
    const std::scoped_lock lock(mutex_);
    if (abandoned_) cause_ = cause + "; then " + fault.cause();
    throw broken_group(cause + "; then " + fault.cause());
  }
  // A rank may be trying the failed request again, while its peers have gone on to the next.
  if (std::ranges::count(inputs, inputs_) != size()) {
    inputs_ = 0;
    TORCH_CHECK(false, "flashcomm: the inputs differ between the ranks, in their first call since ", cause);
  }
}

void Group::connect(Rendezvous& ranks) {
  Choice choice = set_up_backend(ranks, device_);
  const std::scoped_lock lock(mutex_);
  choice_ = std::move(choice);
  if (broken_) choice_.backend->abort(0, cause_);
}

void Group::rendezvous(c10::function_ref<void(Rendezvous&)> body) {
  auto ranks = std::make_unique<Rendezvous>(*transport_, device_);
  try {
    body(*ranks);
    ranks->finish();
  } catch (const std::exception& error) {
    if (ranks->finished()) throw;
    const auto* fault = dynamic_cast<const GroupFault*>(&error);
    const std::string cause =
        fault != nullptr ? fault->cause() : c10::str("rank ", rank(), " failed in set-up: ", message_of(error));
    abandoned_ = std::move(ranks);
    abandoned_->abort(cause);
    break_with(cause, /*first=*/0);  // for the peers whose set-up is complete
    throw;
  }
}

void Group::check_not_broken() const {
  if (broken_) throw broken_group(cause_);
}

void Group::break_with(const std::string& cause, std::optional<uint64_t> first) {
  ++faults_;
  const std::scoped_lock lock(mutex_);
  if (broken_) return;
  cause_ = cause;
  broken_ = true;
  if (first && choice_.backend) choice_.backend->abort(*first, cause);
}

// A call that is only being captured does not count, since a capture may fail midway on one rank alone.
uint64_t Group::count_call() {
  return choice_.backend && choice_.backend->is_capturing() ? calls_ : ++calls_;
}

Results Group::run(c10::function_ref<Call()> check, const Operands& operands) {
  const ExclusiveUse exclusive(*this);
  const c10::DeviceGuard on_device(operands.x.device());
  Backend& backend = this->backend();
  Signature signature{.number = count_call()};
  Call call;
  Route route;
  try {
    call = check();
    choice_.tuning.apply(call, name_of(operands.x.scalar_type()));
    sign(signature, call, operands);
    route = backend.commit(call, operands, signature);
    sign_route(signature, call, route);
    if (size() > 1 && backend.compares_next_call()) {
      signature.inputs = static_cast<uint32_t>(digest_of_shared(call, operands, take_inputs()));
    } else if (size() > 1 && has_norm(call.op) && !call.norm_is_compared && !backend.may_be_capturing()) {
      inputs_ = mix_digest(inputs_, std::bit_cast<uint64_t>(operands.norm.eps));
      hold_shared(operands, held_);
    }
  } catch (const GroupFault& fault) {
    break_with(fault.cause(), std::nullopt);
    throw;
  } catch (const std::exception& error) {
    skip_last_call(message_of(error), /*may_wait=*/true);
    throw;
  }

  Results results;
  std::exception_ptr unsent;
  const auto communicate = [&] {
    if (!call.deferred) backend.finish_all();
    backend.begin(signature);
    try {
      results = backend.run(call, route, operands);
    } catch (const GroupFault&) {
      throw;
    } catch (const std::exception& error) {  // most often, there is no memory for the result
      if (backend.has_sent()) throw;
      skip_last_call(message_of(error), /*may_wait=*/false);
      unsent = std::current_exception();
    }
  };
  together(communicate, [&] { return describe(signature); });
  if (unsent) std::rethrow_exception(unsent);
  if (!call.deferred) completed_ = calls_;
  last_error_.clear();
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
    break_with(fault.cause(), std::nullopt);
    if (in_request_) throw GroupFault(fault.cause());  // the next request starts afresh, so it needs no new group
    throw;
  } catch (const std::exception& error) {
    break_with(c10::str("rank ", rank(), " failed in ", what(), ": ", message_of(error)), completed_ + 1);
    throw;
  }
}

void Group::expect_equal(at::TensorList tensors, int64_t note) {
  const ExclusiveUse exclusive(*this);
  if (size() == 1 || (choice_.backend && choice_.backend->may_be_capturing())) return;
  const bool may_start_afresh = broken_ || !last_error_.empty();
  inputs_ = mix_digest(inputs_, note);
  for (const at::Tensor& tensor : tensors) {
    if (tensor.is_cpu() || may_start_afresh) {
      inputs_ = digest_of(tensor, inputs_);
    } else {
      held_.push_back(tensor.detach().clone());
    }
  }
}

uint64_t Group::take_inputs() {
  for (at::Tensor& tensor : held_) {
    for (const int64_t size : tensor.sizes()) inputs_ = mix_digest(inputs_, size);
    tensor = tensor.contiguous().as_strided({tensor.numel()}, {1}).view(at::kChar);
  }
  if (!held_.empty()) inputs_ = digest_of(held_.size() > 1 ? at::cat(held_) : held_[0], inputs_);  // in one wait
  held_.clear();
  return std::exchange(inputs_, 0);
}

void Group::forget_inputs() {
  inputs_ = 0;
  held_.clear();
}

void Group::compare_calls() {
  {
    const ExclusiveUse exclusive(*this);
    const c10::DeviceGuard on_device(device_);
    if (!backend().ask_for_comparison()) return;
  }
  run([] { return Call{Op::kAllReduce}; }, {at::empty({0, 0}, at::TensorOptions(device_).dtype(at::kFloat))});
}

void Group::skip(const std::string& error, bool may_wait) noexcept {
  try {
    const ExclusiveUse exclusive(*this);
    forget_inputs();
    if (broken_) return;
    const c10::DeviceGuard on_device(device_);
    if (may_wait) backend();
    count_call();
    skip_last_call(error, may_wait);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the caller has the first error to raise
  }
}

void Group::skip_last_call(const std::string& error, bool may_wait) noexcept {
  forget_inputs();
  last_error_ = error.empty() ? "an error" : error;
  try {
    if (choice_.backend) choice_.backend->skip(calls_, error, may_wait);
  } catch (const GroupFault& fault) {
    break_with(fault.cause(), std::nullopt);
  } catch (const std::exception& other) {
    break_with(c10::str("rank ", rank(), " failed: ", error, "; then ", message_of(other)), completed_ + 1);
  }
}

void Group::begin_request() {
  const ExclusiveUse exclusive(*this);
  if (choice_.backend && (broken_ || !last_error_.empty())) {
    const c10::DeviceGuard on_device(device_);
    abort_request(last_error_);
    backend();
  }
  in_request_ = true;
}

void Group::abandon_request(const std::string& error, bool may_wait) noexcept {
  skip(error, may_wait);
  try {
    const ExclusiveUse exclusive(*this);
    if (choice_.backend) abort_request(error);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the caller has the first error to raise
  }
}

void Group::abort_request(const std::string& error) {
  break_with(c10::str("rank ", rank(), " failed: ", error), std::nullopt);
  choice_.backend->abort(completed_ + 1, cause_);  // even if they know, since `await_aborts` needs it of every rank
  may_start_afresh_ = true;
}

void Group::leave() {
  const std::scoped_lock lock(mutex_);
  if (choice_.backend) choice_.backend->leave();
  choice_ = {};
}

void Group::report_lost_peer() const {
  const std::scoped_lock lock(mutex_);
  if (!broken_ && choice_.transport) choice_.transport->report_lost_peer();
}

void Group::warm_up() {
  compare_calls();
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

Thresholds Group::thresholds() const {
  const std::scoped_lock lock(mutex_);
  const Tuning& tuning = choice_.tuning;
  return {tuning.fc1_min_tokens, tuning.overlap_min_tokens, tuning.reach(),
          !choice_.backend || choice_.backend->crosses_links()};
}

void Group::retune(Tuning tuning) {
  const ExclusiveUse exclusive(*this);
  backend();
  const std::scoped_lock lock(mutex_);
  choice_.tuning = std::move(tuning);
}

}  // namespace flashcomm
