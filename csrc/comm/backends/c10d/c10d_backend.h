#pragma once

#include <memory>

#include "comm/backends/c10d/lockstep.h"
#include "comm/backends/chunked/chunked_backend.h"
#include "comm/transport/headed_transport.h"

namespace flashcomm {

// Any device and any group, over the group's own gloo, NCCL or HCCL.
class C10dBackend : public ChunkedBackend {
 public:
  C10dBackend(const Transport& transport, at::Device device);

  const char* name() const override { return "c10d"; }
  void connect(bool check_calls) override;
  bool may_be_capturing() const override;
  bool compares_next_call() const override;
  bool ask_for_comparison() override;
  void begin(const Signature& signature) override;
  bool has_sent() const override { return lockstep_->has_sent(); }
  void skip(uint64_t number, const std::string& error, bool may_wait) override;
  void abort(uint64_t first, const std::string& cause) override { lockstep_->abort(first, cause); }
  void await_aborts() override { lockstep_->await_aborts(); }

 protected:
  Lockstep& lockstep() { return *lockstep_; }

 private:
  C10dBackend(const Transport& transport, at::Device device, std::unique_ptr<HeadedTransport> heads);

  bool lockstep_compares_next_call() const;

  const Transport& link_;
  std::unique_ptr<HeadedTransport> heads_;  // for CPU tensors on gloo, which then travel through it
  std::unique_ptr<Lockstep> lockstep_;
};

}  // namespace flashcomm
