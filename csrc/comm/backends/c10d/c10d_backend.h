#pragma once

#include <memory>

#include "comm/backends/c10d/lockstep.h"
#include "comm/backends/chunked/chunked_backend.h"

namespace flashcomm {

// Any device and any group, over the group's own gloo, NCCL or HCCL.
class C10dBackend : public ChunkedBackend {
 public:
  using ChunkedBackend::ChunkedBackend;

  const char* name() const override { return "c10d"; }
  void connect(bool check_calls) override {
    lockstep_ = std::make_unique<Lockstep>(transport(), device(), check_calls);
  }
  bool compares_calls() const override { return lockstep_->compares_calls() && !is_capturing(); }
  void begin(const Signature& signature) override { lockstep_->begin(signature, compares_calls()); }
  bool has_sent() const override { return lockstep_->has_sent(); }
  void skip(uint64_t number, const std::string& error, bool may_wait) override {
    // A capture that fails has launched nothing, so no peer waits for it.
    if (!is_capturing()) lockstep_->skip(number, error, may_wait && compares_calls());
  }
  void abort(uint64_t first, const std::string& cause) override { lockstep_->abort(first, cause); }
  void await_aborts() override { lockstep_->await_aborts(); }

 private:
  std::unique_ptr<Lockstep> lockstep_;
};

}  // namespace flashcomm
