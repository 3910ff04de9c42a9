// The ops on a resolved group: each checks its arguments, describes the call, and hands it to the group.
#pragma once

#include "comm/group/group.h"
#include "ops/checks.h"

namespace flashcomm::ops {

// How the rows of a call are dealt out and sent. Each op reads only what its schema has.
struct Rows {
  std::optional<int64_t> group_size = {};
  int64_t align = 1;
  int64_t num_tokens = 0;
  std::string_view wire = "exact";
  bool deferred = false;
  // Leaves a norm's weight and the residual out of the comparison of the ranks' calls, which reads them in full. It is
  // for a caller whose weights were compared once, and whose residual is made of sums. All ranks must pass the same.
  bool norm_is_compared = false;
};

at::Tensor run_collective(Group& group, Op op, const at::Tensor& x, const Rows& rows);
at::Tensor run_mm(Group& group, Op op, const MmArguments& args, const Rows& rows);

Results run_all_reduce_norm(Group& group, const at::Tensor& x, const NormArguments& norm, const Rows& rows);
Results run_mm_all_reduce_norm(Group& group, const MmArguments& args, const NormArguments& norm, const Rows& rows);
// mm_all_reduce_norm for a caller that vouches for the norm. To the other ranks it is mm_all_reduce, so each may take
// the norm in the same pass or not.
Results run_mm_all_reduce_then_norm(Group& group, const MmArguments& args, const Norm& norm, const Rows& rows);
void run_all_reduce_in_place(Group& group, const at::Tensor& x, const Rows& rows);
// What run_all_reduce_in_place would leave in x, as a new tensor. To the other ranks the two are the same call.
at::Tensor run_all_reduce_copy(Group& group, const at::Tensor& x, const Rows& rows);
// Talks to no other rank.
Results run_add_rms_norm(const at::Tensor& x, const NormArguments& norm);

// Which route the same arguments would take. Only x's shape and type are read, and no route depends on a norm's.
Explanation explain_collective(const Group& group, Op op, const at::Tensor& x, const Rows& rows);
Explanation explain_mm(const Group& group, Op op, const MmArguments& args, const Rows& rows);

Operands operands_of(const MmArguments& args);

}  // namespace flashcomm::ops
