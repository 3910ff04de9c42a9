// A call to any version of the three fused ops.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "communicator.h"
#include "tensor.h"

namespace stand_in {

enum class FusedOp { kReduceScatter, kAllGather, kAllReduce };

// The defaults are for arguments that an entry point does not have.
struct FusedCall {
  FusedOp op;
  Tensor x;
  Tensor w;
  std::optional<Tensor> bias;
  Tensor out;
  std::string group;
  int64_t comm_turn;
  int64_t stream_mode;
  // Present in V2 of reduce-scatter and all-gather, and in V3 of all-reduce.
  std::optional<std::string> comm_mode = {};
  std::string reduce_op = "sum";
  int64_t gather_index = 0;
  std::optional<Tensor> gathered = {};
  std::optional<Tensor> addend = {};
  std::optional<Tensor> x_scale = {};
  std::optional<Tensor> w_scale = {};
  std::optional<Tensor> out_scale = {};
};

// Refuses a call that the vendor's documents forbid.
void check_before_launch(const FusedCall& call, const std::shared_ptr<Communicator>& communicator);

// The one rule that depends on a tensor's contents, which are known only once the stream reaches the op.
void check_bias_values(const FusedCall& call);

}  // namespace stand_in
