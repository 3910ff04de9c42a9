#include "comm/backends/c10d/c10d_backend.h"

#include "common/host.h"

namespace flashcomm {
namespace {

std::unique_ptr<HeadedTransport> heads_over(const Transport& transport, at::Device device) {
  const bool can_send_heads = device.is_cpu() && transport.size() > 1 && transport.messenger() != nullptr;
  return can_send_heads ? std::make_unique<HeadedTransport>(transport) : nullptr;
}

}  // namespace

C10dBackend::C10dBackend(const Transport& transport, at::Device device)
    : C10dBackend(transport, device, heads_over(transport, device)) {}

C10dBackend::C10dBackend(const Transport& transport, at::Device device, std::unique_ptr<HeadedTransport> heads)
    : ChunkedBackend(heads ? *heads : transport, device), link_(transport), heads_(std::move(heads)) {}

void C10dBackend::connect(bool check_calls) {
  using enum Lockstep::Comparison;
  Lockstep::Comparison comparison = check_calls || device().is_cpu() ? kAtEachCall : kAtIntervals;
  // The heads compare the calls. A check adds only the news of a failed one, where there is no board to carry that.
  if (size() == 1 || (heads_ && (link_.is_dedicated() || !check_calls))) comparison = kNever;
  lockstep_ = std::make_unique<Lockstep>(link_, device(), comparison);
}

bool C10dBackend::may_be_capturing() const {
  return !device().is_cpu() && host().may_be_capturing(device().str());
}

bool C10dBackend::lockstep_compares_next_call() const {
  return lockstep_->compares_each_call() ? !is_capturing() : lockstep_->is_due() && !may_be_capturing();
}

bool C10dBackend::compares_next_call() const {
  return heads_ || lockstep_compares_next_call();
}

bool C10dBackend::ask_for_comparison() {
  return !may_be_capturing() && lockstep_->ask_for_comparison();
}

void C10dBackend::begin(const Signature& signature) {
  lockstep_->begin(signature, lockstep_compares_next_call(), is_capturing());
  if (heads_) heads_->begin(signature);
}

void C10dBackend::skip(uint64_t number, const std::string& error, bool may_wait) {
  // A capture that fails has launched nothing, so no peer waits for it.
  if (!is_capturing()) lockstep_->skip(number, error, may_wait);
}

}  // namespace flashcomm
