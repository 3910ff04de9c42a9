#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <tuple>

#include "comm/backends/ascend/contract.h"
#include "comm/backends/c10d/c10d_backend.h"

namespace flashcomm {

// NPU tensors in an HCCL group: torch_npu's fused ops where the contract allows, and HCCL's collectives for the rest.
class AscendBackend final : public C10dBackend {
 public:
  // Must precede any step of set-up.
  static void check_not_capturing();

  // Knows only this rank's platform until `connect`, which is enough to tell likely routes.
  AscendBackend(const Transport& transport, at::Device device);
  // Creates the communicator, and agrees on a platform with the other ranks.
  void connect(bool check_calls) override;

  const char* name() const override { return "ascend"; }
  Route commit_route(const Call& call, const Operands& operands, const Signature& signature) override;
  void warm_up() override;

 private:
  // What the ranks' weights in one call have in common.
  struct Weights {
    bool are_alike = true;  // in size and format
    bool are_nz = false;
    bool have_plain_strides = true;
  };
  // What all ranks know of a call that has `shard_sizes`: its collective, row length, shard and type.
  using Shape = std::tuple<Collective, int64_t, int64_t, ascend::Type>;

  bool is_capturing() const override;
  bool may_be_capturing() const override { return is_capturing(); }
  Route choose_route(const Call& call, const Operands& operands) const override;
  at::Tensor fused_reduce(const Call& call, const Route& route, const Operands& operands) override;
  at::Tensor fused_gather(const Call& call, const Route& route, const Operands& operands) override;
  const char* wire_obstacle(const Call& call, const Operands& operands) const override;

  ascend::Request request_for(const Call& call, const Operands& operands, const std::optional<Weights>& agreed) const;
  std::optional<Weights> settled_weights(const Call& call, const Operands& operands) const;
  Weights agree_on_weights(const Call& call, const Operands& operands, Signature signature);
  void claim_ai_cpu();

  void* hccl_;
  ascend::Platform platform_;
  std::optional<CommMode> all_reduce_mode_;
  std::map<Shape, Weights> settled_;  // by the first call of each shape
  bool claim_settled_ = false;
  std::shared_ptr<void> ai_cpu_claim_;
};

}  // namespace flashcomm
