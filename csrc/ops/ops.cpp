#include "ops/ops.h"

#include <algorithm>

#include "common/rows.h"

namespace flashcomm::ops {
namespace {

Call describe_rows(const Group& group, Op op, const at::Tensor& x, const Rows& rows) {
  const char* name = name_of(op);
  if (scatters(op)) check_scatter(name, rows.group_size.value_or(0), rows.align);
  if (rows.group_size) check_group_size(name, *rows.group_size, group.size());
  if (gathers(op)) {
    check_gather(name, x, rows.num_tokens);
    check_gather_covers(name, x.size(0), rows.num_tokens, group.size());
    return {op, rows.num_tokens, x.size(0), c10::multiply_integers(x.sizes().slice(1))};
  }
  Call call{op, x.size(0), x.size(0), x.size(1)};
  if (scatters(op)) call.local_rows = rows_per_rank(call.tokens, group.size(), rows.align);
  return call;
}

Call describe_collective(const Group& group, Op op, const at::Tensor& x, const Rows& rows) {
  if (!gathers(op)) check_summand(name_of(op), x);
  return describe_rows(group, op, x, rows);
}

Call describe_mm(const Group& group, Op op, const MmArguments& args, const Rows& rows) {
  check_mm(name_of(op), args);
  Call call = describe_rows(group, op, args.x, rows);
  call.cols = args.w.size(gathers(op) ? 0 : 1);
  call.shard = args.w.size(gathers(op) ? 1 : 0);
  if (args.shard_sizes) {
    check_shard_sizes(op, *args.shard_sizes, call.shard, group.rank(), group.size());
    call.all_shards = c10::sum_integers(*args.shard_sizes);
    call.uneven_shards = std::ranges::count(*args.shard_sizes, call.shard) != group.size();
  }
  call.fusion = parse_fusion(args.fusion);
  call.comm_mode = parse_comm_mode(args.comm_mode);
  return call;
}

at::Tensor dense(const std::optional<at::Tensor>& vector) {
  if (!vector) return {};
  return vector->layout() == at::kStrided ? vector->contiguous() : *vector;  // the checks refuse the latter
}

}  // namespace

Operands operands_of(const MmArguments& args) {
  return {args.x,
          args.w,
          dense(args.bias),
          dense(args.x_scale),
          dense(args.w_scale),
          args.out_dtype.value_or(at::kBFloat16)};
}

at::Tensor run_collective(Group& group, Op op, const at::Tensor& x, const Rows& rows) {
  return group.run([&] { return describe_collective(group, op, x, rows); }, {x});
}

at::Tensor run_mm(Group& group, Op op, const MmArguments& args, const Rows& rows) {
  return group.run([&] { return describe_mm(group, op, args, rows); }, operands_of(args));
}

Explanation explain_collective(const Group& group, Op op, const at::Tensor& x, const Rows& rows) {
  return group.explain(describe_collective(group, op, x, rows), {x});
}

Explanation explain_mm(const Group& group, Op op, const MmArguments& args, const Rows& rows) {
  return group.explain(describe_mm(group, op, args, rows), operands_of(args));
}

}  // namespace flashcomm::ops
