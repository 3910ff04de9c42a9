#include "ops/ops.h"

#include <c10/core/DeviceGuard.h>
#include <c10/util/accumulate.h>

#include <algorithm>

#include "common/rows.h"
#include "compute/local_mm.h"
#include "compute/norm.h"

namespace flashcomm::ops {
namespace {

constexpr int64_t kScalarSize[] = {1};

Call describe_rows(const Group& group, Op op, const at::Tensor& x, const Rows& rows) {
  const char* name = name_of(op);
  if (scatters(op)) check_scatter(name, rows.group_size.value_or(0), rows.align);
  if (rows.group_size) check_group_size(name, *rows.group_size, group.size());
  if (gathers(op)) {
    check_gather(name, x, rows.num_tokens);
    check_gather_covers(name, x.size(0), rows.num_tokens, group.size());
    return {op, rows.num_tokens, x.size(0), c10::multiply_integers(x.sizes().slice(1))};
  }
  const at::IntArrayRef sizes = x.dim() > 0 ? x.sizes() : at::IntArrayRef(kScalarSize);
  const int64_t tokens = c10::multiply_integers(sizes.begin(), sizes.end() - 1);
  Call call{op, tokens, tokens, sizes.back()};
  if (scatters(op)) call.local_rows = rows_per_rank(call.tokens, group.size(), rows.align);
  call.wire = parse_wire(rows.wire);
  call.deferred = rows.deferred;
  call.norm_is_compared = rows.norm_is_compared;
  return call;
}

Call describe_collective(const Group& group, Op op, const at::Tensor& x, const Rows& rows) {
  if (op == Op::kAllReduceInPlace) {
    check_summable(name_of(op), x);
  } else if (!gathers(op)) {
    check_summand(name_of(op), x);
  }
  return describe_rows(group, op, x, rows);
}

Call describe_mm(const Group& group, Op op, const MmArguments& args, const Rows& rows) {
  check_mm(name_of(op), args);
  Call call = describe_rows(group, op, args.x, rows);
  call.cols = (gathers(op) ? args.x : args.w).size(1);
  call.shard = (gathers(op) ? args.w : args.x).size(1);
  if (args.shard_sizes) {
    check_shard_sizes(op, *args.shard_sizes, call.shard, group.rank(), group.size());
    call.all_shards = c10::sum_integers(*args.shard_sizes);
    call.uneven_shards = std::ranges::count(*args.shard_sizes, call.shard) != group.size();
  }
  call.fusion = parse_fusion(args.fusion);
  call.comm_mode = parse_comm_mode(args.comm_mode);
  return call;
}

at::Tensor dense(const at::Tensor& tensor) {
  const bool is_plain = tensor.defined() && tensor.layout() == at::kStrided && !tensor.is_nested();
  return is_plain ? tensor.contiguous() : tensor;  // the checks refuse the latter
}

at::Tensor dense(const std::optional<at::Tensor>& vector) {
  return vector ? dense(*vector) : at::Tensor();
}

Norm norm_of(const NormArguments& norm) {
  return {norm.residual, dense(norm.weight), norm.eps};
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
  return group.run([&] { return describe_collective(group, op, x, rows); }, {x}).out;
}

at::Tensor run_mm(Group& group, Op op, const MmArguments& args, const Rows& rows) {
  return group.run([&] { return describe_mm(group, op, args, rows); }, operands_of(args)).out;
}

Results run_all_reduce_norm(Group& group, const at::Tensor& x, const NormArguments& norm, const Rows& rows) {
  const auto check = [&] {
    const Call call = describe_collective(group, Op::kAllReduceNorm, x, rows);
    check_norm(name_of(call.op), norm, x, x.sym_sizes(), x.scalar_type());
    return call;
  };
  return group.run(check, {.x = x, .norm = norm_of(norm)});
}

Results run_mm_all_reduce_norm(Group& group, const MmArguments& args, const NormArguments& norm, const Rows& rows) {
  Operands operands = operands_of(args);
  operands.norm = norm_of(norm);
  const auto check = [&] {
    const Call call = describe_mm(group, Op::kMmAllReduceNorm, args, rows);
    check_norm(name_of(call.op), norm, args.x, {c10::SymInt(call.tokens), c10::SymInt(call.cols)}, operands.out_type());
    return call;
  };
  return group.run(check, operands);
}

Results run_mm_all_reduce_then_norm(Group& group, const MmArguments& args, const Norm& norm, const Rows& rows) {
  Operands operands = operands_of(args);
  operands.norm = norm;
  return group.run([&] { return describe_mm(group, Op::kMmAllReduce, args, rows); }, operands);
}

void run_all_reduce_in_place(Group& group, const at::Tensor& x, const Rows& rows) {
  const auto check = [&] {
    check_in_place(name_of(Op::kAllReduceInPlace), x);
    x.unsafeGetTensorImpl()->bump_version();  // throws for an inference tensor outside inference mode
    return describe_rows(group, Op::kAllReduceInPlace, x, rows);
  };
  const at::Tensor buffer = dense(x);
  group.run(check, {.x = buffer, .out = buffer});
  if (!buffer.is_same(x)) x.copy_(buffer);
}

at::Tensor run_all_reduce_copy(Group& group, const at::Tensor& x, const Rows& rows) {
  at::Tensor out = new_tensor(x.sizes(), x.options());
  group.run([&] { return describe_collective(group, Op::kAllReduceInPlace, x, rows); }, {.x = dense(x), .out = out});
  return out;
}

Results run_add_rms_norm(const at::Tensor& x, const NormArguments& norm) {
  check_add_rms_norm(x, norm);
  const c10::DeviceGuard on_device(x.device());
  return local_add_rms_norm(x, norm_of(norm));
}

Explanation explain_collective(const Group& group, Op op, const at::Tensor& x, const Rows& rows) {
  return group.explain(describe_collective(group, op, x, rows), {x});
}

Explanation explain_mm(const Group& group, Op op, const MmArguments& args, const Rows& rows) {
  return group.explain(describe_mm(group, op, args, rows), operands_of(args));
}

}  // namespace flashcomm::ops
