// Argument checks, shared by the real and the meta kernels. Sizes may be symbolic.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string_view>

#include "common/call.h"
#include "compute/experts.h"

namespace flashcomm {

// The arguments that the matmul ops have in common.
struct MmArguments {
  const at::Tensor& x;
  const at::Tensor& w;
  const std::optional<at::Tensor>& bias;
  const std::optional<at::Tensor>& x_scale;
  const std::optional<at::Tensor>& w_scale;
  std::optional<at::ScalarType> out_dtype;
  at::OptionalIntArrayRef shard_sizes;
  std::string_view fusion;
  std::string_view comm_mode;
};

// The arguments that the ops with a norm have in common.
struct NormArguments {
  const at::Tensor& residual;
  const at::Tensor& weight;
  double eps;
};

// Everything that can be checked without the group. Returns the type of the result.
at::ScalarType check_mm(const char* op, const MmArguments& args);
void check_summand(const char* op, const at::Tensor& x);
// The same of any shape.
void check_summable(const char* op, const at::Tensor& x);
void check_in_place(const char* op, const at::Tensor& x);
// For a norm that follows a sum of this shape and type, on x's device.
void check_norm(const char* op, const NormArguments& norm, const at::Tensor& x, c10::SymIntArrayRef sizes,
                at::ScalarType type);
void check_add_rms_norm(const at::Tensor& x, const NormArguments& norm);
void check_scatter(const char* op, int64_t group_size, int64_t align);
void check_gather(const char* op, const at::Tensor& x, const c10::SymInt& num_tokens);

// For concrete tensors.
void check_experts(const Experts& experts, const at::Tensor& x, const at::Tensor& x_scale, const at::Tensor& choices,
                   const at::Tensor& weights);

// What only the group can tell.
void check_group_size(const char* op, int64_t given, int actual);
void check_gather_covers(const char* op, int64_t local_rows, int64_t num_tokens, int group_size);
void check_shard_sizes(Op op, at::IntArrayRef shard_sizes, int64_t own, int rank, int group_size);

}  // namespace flashcomm
