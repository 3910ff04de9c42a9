#include "decoder/ranks.h"

#include <ATen/record_function.h>

namespace flashcomm::decoder {

template <typename Body>
auto Ranks::with_arguments(const Normed& x, const Linear& linear, const Body& body) const {
  const Normed taken = linear.take(x);
  std::optional<at::Tensor> scale, bias = linear.bias;
  if (taken.scale.defined()) scale = taken.scale;
  if (bias && bias->scalar_type() != type_) bias = bias->to(type_);
  const MmArguments args{taken.values, linear.w,           bias,          scale,           linear.scale,
                         type_,        linear.shard_sizes, linear.fusion, linear.comm_mode};
  return body(
      args,
      ops::Rows{
          .group_size = size(), .align = schedule_.fc1_align, .num_tokens = schedule_.fc1_tokens, .wire = linear.wire});
}

at::Tensor Ranks::project(const Normed& x, const Linear& linear) const {
  return with_arguments(x, linear, [&](const MmArguments& args, const ops::Rows& rows) {
    return shards_tokens() ? ops::run_mm(*group_, Op::kAllGatherMm, args, rows) : local_mm(ops::operands_of(args));
  });
}

at::Tensor Ranks::reduce(const at::Tensor& x, const Linear& linear, bool deferred) const {
  return with_arguments({x}, linear, [&](const MmArguments& args, ops::Rows rows) {
    if (group_ == nullptr) return local_mm(ops::operands_of(args));
    rows.deferred = deferred;
    return ops::run_mm(*group_, shards_tokens() ? Op::kMmReduceScatter : Op::kMmAllReduce, args, rows);
  });
}

void Ranks::finish(const at::Tensor& sum) const {
  RECORD_USER_SCOPE("flashcomm::_finish_sum");
  if (group_ != nullptr) group_->finish(sum);
}

Results Ranks::reduce_and_norm(const at::Tensor& x, const Linear& linear, const Norm& norm) const {
  return with_arguments({x}, linear, [&](const MmArguments& args, const ops::Rows& rows) {
    return ops::run_mm_all_reduce_then_norm(*group_, args, norm, rows);
  });
}

at::Tensor Ranks::gather(const at::Tensor& x, int64_t rows) const {
  return group_ != nullptr ? ops::run_collective(*group_, Op::kAllGather, x, {.num_tokens = rows}) : x;
}

at::Tensor Ranks::sum(const at::Tensor& partial, std::string_view wire) const {
  if (group_ == nullptr) return partial;
  return ops::run_collective(*group_, shards_tokens() ? Op::kReduceScatter : Op::kAllReduce, partial,
                             {.group_size = size(), .align = schedule_.fc1_align, .wire = wire});
}

}  // namespace flashcomm::decoder
