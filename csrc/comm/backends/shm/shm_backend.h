#pragma once

#include <memory>

#include "comm/backends/backend.h"
#include "comm/backends/shm/collectives.h"

namespace flashcomm {

// CPU tensors, among ranks that share memory.
class ShmBackend final : public Backend {
 public:
  // Without a channel the back end can only tell routes.
  ShmBackend(int rank, int size, std::unique_ptr<shm::Channel> channel)
      : Backend(rank, size), channel_(std::move(channel)) {}

  const char* name() const override { return "shm"; }
  bool crosses_links() const override { return false; }
  void begin(const Signature& signature) override { channel_->begin_call(signature); }
  bool has_sent() const override { return channel_->has_sent(); }
  void skip(uint64_t number, const std::string& error, bool /*may_wait*/) override {
    channel_->skip_call(number, error);
  }
  void abort(uint64_t /*first*/, const std::string& cause) override {
    if (channel_) channel_->break_with(cause);
  }
  void leave() override { channel_.reset(); }

 private:
  at::Tensor reduce(const Call& call, const Operands& operands) override;
  at::Tensor gather(const Call& call, const at::Tensor& x) override;
  Route choose_route(const Call& call, const Operands& operands) const override;
  at::Tensor fused_reduce(const Call& call, const Route& route, const Operands& operands) override;
  at::Tensor unfused_reduce(const Call& call, const Operands& operands) override;
  at::Tensor fused_gather(const Call& call, const Route& route, const Operands& operands) override;
  const char* wire_obstacle(const Call&, const Operands&) const override {
    return "the ranks share memory, where quantising costs more than it saves";
  }
  Route norm_route() const override { return {true, "the residual and the norm are taken in the sum's own pass"}; }
  Results reduce_and_norm(const Call& call, const Route& route, const Operands& operands) override;

  // Each of these takes the operands' norm too, if the call has one.
  Results reduce_copy(const Call& call, const at::Tensor& partial, const Operands& operands);
  Results reduce_product(const Call& call, const Operands& operands);
  Results run_reduction(const Call& call, shm::Reduction job, const Operands& operands);

  std::unique_ptr<shm::Channel> channel_;
};

}  // namespace flashcomm
