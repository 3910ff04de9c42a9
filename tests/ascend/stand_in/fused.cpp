// The fused ops in fp16, bf16 and int8. What they refuse is in fused_rules.cpp.
#include "fused.h"

#include "aclnn.h"
#include "matmul.h"

namespace stand_in {
namespace {

// The reducing ops compute this on every rank, so their sum holds the bias and the addend once for each.
Values local_product(const FusedCall& call, const Tensor& x, const OptionalTensor& x_scale) {
  Values values = scaled_product(x, call.w, x_scale, call.w_scale, call.bias);
  if (call.addend) {
    const Values added = call.addend->read();
    for (size_t i = 0; i < values.size(); ++i) values[i] += added[i];
  }
  return values;
}

// Every rank must give the same.
std::string describe(const FusedCall& call) {
  const char* op = call.op == FusedOp::kAllGather   ? "all-gather"
                   : call.op == FusedOp::kAllReduce ? "all-reduce"
                                                    : "reduce-scatter";
  return std::string("a fused ") + op + " of " + to_string(call.x.shape) + " @ " + to_string(call.w.shape) + " in " +
         name_of(call.x.type) + " to " + name_of(call.out.type) + ", comm_mode " + call.comm_mode.value_or("absent");
}

void gather_then_multiply(const FusedCall& call, Communicator& communicator) {
  std::vector<std::byte> memory(call.x.bytes() * communicator.size);
  const Tensor all = Tensor::contiguous(call.x.type, {call.out.size(0), call.x.size(1)}, memory.data());
  communicator.all_gather(describe(call), call.x, all);
  std::vector<float> scales(all.size(0));
  OptionalTensor all_scales;
  if (call.x_scale) {
    all_scales = Tensor::contiguous(Type::kFloat, {all.size(0), 1}, scales.data());
    communicator.all_gather("the scales of " + describe(call), *call.x_scale, *all_scales);
  }
  call.out.write(local_product(call, all, all_scales));
  if (call.gathered && call.gathered->count() > 0) call.gathered->copy_from(all);
}

void multiply_then_reduce(const FusedCall& call, Communicator& communicator) {
  Values values = local_product(call, call.x, call.x_scale);
  const Tensor mine = Tensor::contiguous(Type::kDouble, {std::ssize(values)}, values.data());
  if (call.op == FusedOp::kAllReduce) {
    communicator.all_reduce(describe(call), mine, ReduceOp::kSum, call.out);
  } else {
    communicator.reduce_scatter(describe(call), mine, ReduceOp::kSum, call.out);
  }
}

Plan plan(const FusedCall& call) {
  check_before_launch(call, find_communicator(call.group));
  return {describe_matmul(call.x, call.w, call.bias.has_value(), call.group, call.comm_mode), [call] {
            check_bias_values(call);
            const auto run = call.op == FusedOp::kAllGather ? gather_then_multiply : multiply_then_reduce;
            run(call, *find_communicator(call.group));
          }};
}

Plan reduce_scatter(const Tensor& x, const Tensor& w, const OptionalTensor& bias, const std::string& group,
                    const std::string& reduce_op, int64_t comm_turn, int64_t stream_mode, const Tensor& out) {
  FusedCall call{FusedOp::kReduceScatter, x, w, bias, out, group, comm_turn, stream_mode};
  call.reduce_op = reduce_op;
  return plan(call);
}

Plan reduce_scatter_v2(const Tensor& x, const Tensor& w, const OptionalTensor& bias, const OptionalTensor& x_scale,
                       const OptionalTensor& w_scale, const OptionalTensor& out_scale, int64_t /*block_size*/,
                       const std::string& group, const std::string& reduce_op, int64_t comm_turn, int64_t stream_mode,
                       int64_t /*scale_group_size*/, const std::string& comm_mode, const Tensor& out,
                       const OptionalTensor& /*largest*/) {
  FusedCall call{FusedOp::kReduceScatter, x, w, bias, out, group, comm_turn, stream_mode, comm_mode};
  call.reduce_op = reduce_op;
  call.x_scale = x_scale;
  call.w_scale = w_scale;
  call.out_scale = out_scale;
  return plan(call);
}

Plan all_gather(const Tensor& x, const Tensor& w, const OptionalTensor& bias, const std::string& group,
                int64_t gather_index, int64_t comm_turn, int64_t stream_mode, const Tensor& out,
                const OptionalTensor& gathered) {
  FusedCall call{FusedOp::kAllGather, x, w, bias, out, group, comm_turn, stream_mode};
  call.gather_index = gather_index;
  call.gathered = gathered;
  return plan(call);
}

Plan all_gather_v2(const Tensor& x, const Tensor& w, const OptionalTensor& bias, const OptionalTensor& x_scale,
                   const OptionalTensor& w_scale, const OptionalTensor& out_scale, int64_t /*block_size*/,
                   const std::string& group, int64_t gather_index, int64_t comm_turn, int64_t stream_mode,
                   int64_t /*scale_group_size*/, const std::string& comm_mode, const Tensor& out,
                   const OptionalTensor& gathered, const OptionalTensor& /*largest*/) {
  FusedCall call{FusedOp::kAllGather, x, w, bias, out, group, comm_turn, stream_mode, comm_mode};
  call.gather_index = gather_index;
  call.gathered = gathered;
  call.x_scale = x_scale;
  call.w_scale = w_scale;
  call.out_scale = out_scale;
  return plan(call);
}

Plan all_reduce(const Tensor& x, const Tensor& w, const OptionalTensor& bias, const std::string& group,
                const std::string& reduce_op, int64_t comm_turn, int64_t stream_mode, const Tensor& out) {
  FusedCall call{FusedOp::kAllReduce, x, w, bias, out, group, comm_turn, stream_mode};
  call.reduce_op = reduce_op;
  return plan(call);
}

Plan all_reduce_v2(const Tensor& x, const Tensor& w, const OptionalTensor& bias, const OptionalTensor& addend,
                   const std::string& group, const std::string& reduce_op, int64_t comm_turn, int64_t stream_mode,
                   const Tensor& out) {
  FusedCall call{FusedOp::kAllReduce, x, w, bias, out, group, comm_turn, stream_mode};
  call.reduce_op = reduce_op;
  call.addend = addend;
  return plan(call);
}

Plan all_reduce_v3(const Tensor& x, const Tensor& w, const OptionalTensor& bias, const OptionalTensor& addend,
                   const std::string& group, const std::string& reduce_op, const std::string& comm_mode,
                   int64_t comm_turn, int64_t stream_mode, const Tensor& out) {
  FusedCall call{FusedOp::kAllReduce, x, w, bias, out, group, comm_turn, stream_mode, comm_mode};
  call.reduce_op = reduce_op;
  call.addend = addend;
  return plan(call);
}

Plan quant_all_reduce_v2(const Tensor& x, const Tensor& w, const OptionalTensor& bias, const OptionalTensor& addend,
                         const Tensor& w_scale, const OptionalTensor& x_scale, const std::string& group,
                         const std::string& reduce_op, int64_t comm_turn, int64_t stream_mode, const Tensor& out) {
  FusedCall call{FusedOp::kAllReduce, x, w, bias, out, group, comm_turn, stream_mode};
  call.reduce_op = reduce_op;
  call.addend = addend;
  call.x_scale = x_scale;
  call.w_scale = w_scale;
  return plan(call);
}

}  // namespace

ACLNN_OP(MatmulReduceScatter, &reduce_scatter)
ACLNN_OP(MatmulReduceScatterV2, &reduce_scatter_v2)
ACLNN_OP(AllGatherMatmul, &all_gather)
ACLNN_OP(AllGatherMatmulV2, &all_gather_v2)
ACLNN_OP(MatmulAllReduce, &all_reduce)
ACLNN_OP(MatmulAllReduceV2, &all_reduce_v2)
ACLNN_OP(MatmulAllReduceV3, &all_reduce_v3)
ACLNN_OP(QuantMatmulAllReduceV2, &quant_all_reduce_v2)

}  // namespace stand_in
