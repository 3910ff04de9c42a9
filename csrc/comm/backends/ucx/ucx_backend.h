#pragma once

#include <memory>

#include "comm/backends/chunked/chunked_backend.h"
#include "comm/backends/ucx/ucx_transport.h"

namespace flashcomm {

// CPU tensors, among ranks on several hosts. Its transport starts a step in microseconds, and
// compares the ranks' calls as it goes.
class UcxBackend final : public ChunkedBackend {
 public:
  explicit UcxBackend(std::unique_ptr<UcxTransport> transport)
      : ChunkedBackend(*transport, at::kCPU), links_(std::move(transport)) {}

  const char* name() const override { return "ucx"; }
  void begin(const Signature& signature) override { links_->begin(signature); }
  bool has_sent() const override { return links_->has_sent(); }
  void skip(uint64_t number, const std::string& error, bool /*may_wait*/) override { links_->skip(number, error); }
  void abort(uint64_t first, const std::string& cause) override { links_->break_with(first, cause); }
  void leave() override { links_->leave(); }

 private:
  int64_t chunk_bytes() const override { return int64_t{64} << 10; }
  int64_t min_fused_chunks() const override { return 2; }
  int64_t max_chunks() const override { return 16; }

  std::unique_ptr<UcxTransport> links_;
};

}  // namespace flashcomm
