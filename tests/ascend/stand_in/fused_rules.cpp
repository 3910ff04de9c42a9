// What the vendor's documents forbid. Where two of them disagree, the stricter one holds. The sources:
//
//   In hicann/ops-transformer at b01d25b2a7ea, under mc2/*/docs/:
//     RS1  aclnnMatmulReduceScatter.md     RS2  aclnnMatmulReduceScatterV2.md
//     AG1  aclnnAllGatherMatmul.md         AG2  aclnnAllGatherMatmulV2.md
//     AR1  aclnnMatmulAllReduce.md         AR3  aclnnMatmulAllReduceV3.md
//     QAR2 aclnnQuantMatmulAllReduceV2.md
//   In Ascend/op-plugin at 517f2e7d0f20, under docs/zh/custom_APIs/torch_npu/:
//     PyRS  torch_npu-npu_mm_reduce_scatter_base.md
//     PyAG  torch_npu-npu_all_gather_base_mm.md
//     PyAR  torch_npu-npu_mm_all_reduce_base.md
//   In xLLM-AI/xllm at 3906f5a91:
//     xLLM  docs/src/content/docs/en/features/flashcomm.md
#include <algorithm>
#include <bit>
#include <limits>

#include "calls.h"
#include "fused.h"
#include "matmul.h"
#include "toolkit.h"

namespace stand_in {
namespace {

constexpr int64_t kMegabyte = int64_t{1024} * 1024;

void require_ranks(const Communicator& communicator, int64_t fewest, int64_t most, const std::string& source) {
  const int64_t size = communicator.size;
  require(std::has_single_bit(static_cast<uint64_t>(size)) && fewest <= size && size <= most,
          "the group has " + std::to_string(size) + " ranks, not a power of two from " + std::to_string(fewest) +
              " to " + std::to_string(most) + " (" + source + ")");
}

void require_out_shape(const FusedCall& call, int64_t rows) {
  Shape expected = call.x.shape;
  expected.front() = rows;
  expected.back() = call.w.size(1);
  require(call.out.shape == expected, "the output is " + to_string(call.out.shape) + ", not " + to_string(expected) +
                                          "; world_size must be the size of the group (PyRS, PyAG)");
}

int64_t count_rows(const Tensor& x) {
  return product({x.shape.begin(), x.shape.end() - 1});
}

// "All" means the ACLNN documents.
void check_any_op(const FusedCall& call) {
  require(chip() != Chip::kOther, "this chip has no fused ops (RS1, RS2, AG1, AG2, AR1, AR3)");
  require(toolkit_at_least(8, 0), "the toolkit must be 8.0.RC2 or later (RS1, AG1, AR1)");
  require(call.w.type == call.x.type, "x and w must have one type (all)");
  require(call.w.dims() == 2 && call.x.size(-1) == call.w.size(0), "w must be [K, N] (all)");
  require(call.x.format != Format::kNz, "x must not be NZ (all)");
  require(call.x.is_contiguous(), "x must be contiguous, and not transposed (all)");
  require(call.w.is_contiguous() || call.w.transpose(0, 1).is_contiguous(),
          "w must be contiguous, or the transpose of a contiguous matrix (all)");
  require(!call.bias || call.bias->shape == Shape{call.w.size(1)}, "the bias must be [N] (all)");
  require(call.reduce_op == "sum", "the reduction must be \"sum\" (RS1, RS2, AR1, AR3)");
  require(call.gather_index == 0, "only x can be gathered (AG1, AG2)");
  require(call.comm_turn == 0, "comm_turn must be 0 (all)");
  require(call.stream_mode == 1, "stream_mode must be 1 (all)");
}

void check_16_bit(const FusedCall& call) {
  require(is_16_bit(call.x.type), "x must be fp16 or bf16, or else int8 (all)");
  require(call.out.type == call.x.type, "the output must have the type of x (all)");
  require(!call.x_scale && !call.w_scale, "fp16 and bf16 take no scales (RS2, AG2, QAR2)");
  require(!call.bias || call.bias->type == call.x.type, "the bias must have the type of x (PyRS, PyAG, AR1)");
}

void check_int8_reduce_scatter_or_all_gather(const FusedCall& call, const Tensor& w_scale) {
  require(chip() != Chip::kA5, "an A5 has no int8 reduce-scatter or all-gather (RS2, AG2)");
  require(call.comm_mode == "aiv", "int8 needs comm_mode \"aiv\" (PyRS, PyAG)");
  require(w_scale.type == Type::kFloat && w_scale.shape == Shape{1, call.w.size(1)},
          "x2_scale must be fp32 [1, N] (RS2, AG2)");
  require(!call.x_scale || (call.x_scale->type == Type::kFloat && call.x_scale->shape == Shape{call.x.size(0), 1}),
          "x1_scale must be fp32 [M, 1] (RS2, AG2)");
  require(w_scale.is_contiguous() && (!call.x_scale || call.x_scale->is_contiguous()),
          "the scales must be contiguous (RS2, AG2)");
  require(!call.bias || call.bias->type == Type::kFloat, "with int8 the bias must be fp32 (RS2)");
}

void check_int8_all_reduce(const FusedCall& call, const Tensor& w_scale) {
  const int64_t n = call.w.size(1);
  require(call.x.count() > 0 && call.w.count() > 0, "x and w must not be empty (QAR2)");
  require(call.x.size(-1) <= 65535 && stored_width(call.w) <= 65535,
          "K, and N unless w is transposed, must not exceed 65535 (QAR2, PyAR)");
  require(w_scale.shape == Shape{1} || w_scale.shape == Shape{n} || w_scale.shape == Shape{1, n},
          "dequant_scale must be [1], [N] or [1, N] (QAR2, PyAR)");
  require(
      call.out.type == Type::kBfloat16 ? w_scale.type == Type::kBfloat16 : w_scale.type == Type::kFloat && call.x_scale,
      "dequant_scale must be bf16 for a bf16 output, and fp32 with a pertoken_scale for fp16 (QAR2, PyAR)");
  require(!call.x_scale || (call.x_scale->type == Type::kFloat && call.x_scale->shape == Shape{count_rows(call.x)}),
          "pertoken_scale must be fp32 [M] (QAR2, PyAR)");
  require(!call.bias || call.bias->type == Type::kInt32, "with int8 the bias must be int32 (QAR2, PyAR)");
}

void check_types_and_scales(const FusedCall& call) {
  require(!call.out_scale, "there must be no quantScale (RS2, AG2)");
  if (call.x.type != Type::kInt8) return check_16_bit(call);
  if (!call.w_scale) throw Refusal("int8 needs a scale for w (PyRS, QAR2)");
  if (call.w_scale->type == Type::kInt64) unimplemented("a scale packed into int64");
  require(is_16_bit(call.out.type), "the output must be fp16 or bf16 (RS2, AG2, QAR2)");
  const auto check = call.op == FusedOp::kAllReduce ? check_int8_all_reduce : check_int8_reduce_scatter_or_all_gather;
  check(call, *call.w_scale);
}

// V1 of reduce-scatter and all-gather, which communicates on the AI CPU.
void check_v1(const Communicator& communicator) {
  if (chip() == Chip::kA2) require_ranks(communicator, 2, 8, "RS1, AG1");
  if (chip() == Chip::kA3) require_ranks(communicator, 2, 32, "RS1, AG1");
  if (chip() == Chip::kA5) require_ranks(communicator, 2, 64, "RS1, AG1");
}

void check_v2_on_a2_or_a3(const FusedCall& call, const Communicator& communicator) {
  require(call.comm_mode == "aiv", "comm_mode must be \"aiv\" (RS2, AG2)");
  // The vendor gives no version. This is the oldest on which vllm-ascend has passed it.
  require(toolkit_at_least(8, 3), "comm_mode \"aiv\" needs CANN 8.3 or later (vllm-ascend 0.11)");
  require_ranks(communicator, 2, 8, "RS2, AG2");
  require(communicator.buffer_megabytes >= 200, "the HCCL buffer, HCCL_BUFFSIZE, must be 200 MB or more (RS2, AG2)");
  require(call.x.count() > 0 && call.w.count() > 0, "x and w must not be empty (RS2, AG2)");
  if (call.op == FusedOp::kAllGather) {
    require(!call.bias, "there must be no bias (AG2)");
    require(call.gathered && call.gathered->count() > 0, "gather_output must be true (AG2, PyAG)");
  }
}

void check_v2_on_a5(const FusedCall& call, const Communicator& communicator) {
  require(call.comm_mode == "ai_cpu" || call.comm_mode == "ccu", "comm_mode must be \"ai_cpu\" or \"ccu\" (RS2, AG2)");
  require_ranks(communicator, 2, 64, "RS2, AG2");
}

void check_reduce_scatter_or_all_gather(const FusedCall& call, const Communicator& communicator) {
  require(call.x.dims() == 2, "x must be [M, K] (RS1, RS2, AG1, AG2)");
  const int64_t k = call.x.size(1);
  require(256 <= k && k < 65535, "K is " + std::to_string(k) + ", outside [256, 65535) (RS1, RS2, AG1, AG2)");
  require(!call.bias || call.bias->is_contiguous(), "the bias must be contiguous (RS1, RS2, AG1)");
  if (!call.comm_mode) {
    check_v1(communicator);
  } else if (chip() == Chip::kA5) {
    check_v2_on_a5(call, communicator);
  } else {
    check_v2_on_a2_or_a3(call, communicator);
  }
}

void check_reduce_scatter(const FusedCall& call, const Communicator& communicator) {
  check_reduce_scatter_or_all_gather(call, communicator);
  require(call.x.size(0) % communicator.size == 0, "the rows must divide by the size of the group (RS1, RS2)");
  require_out_shape(call, call.x.size(0) / communicator.size);
  require(call.w.format != Format::kNz || call.comm_mode == "aiv", "w can be NZ only with \"aiv\" (RS1, RS2, PyRS)");
  require(chip() != Chip::kA5 || call.out.bytes() * communicator.size <= kMegabyte * 256 * 16,
          "the product must not exceed 16 x 256 MB (RS1, RS2)");
}

void check_all_gather(const FusedCall& call, const Communicator& communicator) {
  check_reduce_scatter_or_all_gather(call, communicator);
  require_out_shape(call, call.x.size(0) * communicator.size);
  // AG2 lists only ND, but vllm-ascend passes NZ on real chips.
  require(call.w.format != Format::kNz || call.comm_mode == "aiv", "w can be NZ only with \"aiv\" (AG1, PyAG)");
  if (chip() == Chip::kA5 && call.comm_mode != "ai_cpu") {
    require(call.x.bytes() * communicator.size <= kMegabyte * 256 * 63,
            "the gathered x must not exceed 63 x 256 MB (AG1, AG2)");
  }
}

void check_all_reduce(const FusedCall& call, const Communicator& communicator) {
  require(chip() != Chip::kA3, "an A3 has no fused all-reduce (AR1, AR3, QAR2)");
  require(call.x.dims() == 2 || call.x.dims() == 3, "x must be [M, K] or [B, S, K] (AR1, AR3)");
  const int64_t rows = count_rows(call.x);
  require(std::max({rows, call.w.size(0), call.w.size(1)}) <= std::numeric_limits<int32_t>::max(),
          "M, K and N must fit in 32 bits (AR1, AR3)");
  require_out_shape(call, call.x.size(0));
  require(!call.addend || (call.addend->shape == call.out.shape && call.addend->type == call.out.type),
          "x3 must have the output's shape and type (AR3, PyAR)");
  // PyAR allows NZ, in a sentence that also covers int8.
  require(call.w.format != Format::kNz || (call.w.type == Type::kInt8 && chip() == Chip::kA2),
          "w can be NZ only in int8 on an A2 (AR1, AR3, QAR2)");
  require_ranks(communicator, 1, chip() == Chip::kA2 ? 8 : 64, "AR1, AR3, QAR2");
  const std::string mode = call.comm_mode.value_or("ai_cpu");
  if (chip() == Chip::kA2) {
    require(mode == "ai_cpu", "comm_mode must be \"ai_cpu\" (AR3)");
    // AR1 and AR3 allow empty tensors.
    require(call.x.count() > 0 && call.w.count() > 0, "x and w must not be empty (PyAR)");
  } else {
    require(mode == "ai_cpu" || mode == "ccu", "comm_mode must be \"ai_cpu\" or \"ccu\" (AR3)");
  }
}

// The documents say "in one model": here, in one process for as long as that communicator lives. RS2 and AG2 have no
// such rule, and PyRS and PyAG state it for "ai_cpu" alone.
void claim_only_communicator(const std::shared_ptr<Communicator>& communicator) {
  static std::weak_ptr<Communicator> chosen;
  if (const auto earlier = chosen.lock()) {
    require(earlier == communicator,
            "all fused ops must use one communicator, and " + earlier->name + " has been used (RS1, AG1, AR1, AR3)");
  }
  chosen = communicator;
}

// AR3 says "on one communication link": here, on one communicator.
void claim_only_engine(Communicator& communicator, const std::string& comm_mode) {
  require(communicator.engine.empty() || communicator.engine == comm_mode,
          "a communicator takes one comm_mode, and \"" + communicator.engine + "\" has been used (AR3)");
  communicator.engine = comm_mode;
}

}  // namespace

void check_before_launch(const FusedCall& call, const std::shared_ptr<Communicator>& communicator) {
  check_any_op(call);
  require(call.comm_mode != setting("STAND_IN_FAULTY_MODE", "no mode"),
          "this mode fails, as STAND_IN_FAULTY_MODE asks");
  require(chip() != Chip::kA2 || communicator->size <= std::stoll(setting("STAND_IN_MESH", "32")),
          "HCCS must join every pair of devices (PyRS, PyAG, PyAR)");
  check_types_and_scales(call);
  if (call.op == FusedOp::kReduceScatter) check_reduce_scatter(call, *communicator);
  if (call.op == FusedOp::kAllGather) check_all_gather(call, *communicator);
  if (call.op == FusedOp::kAllReduce) check_all_reduce(call, *communicator);
  // These come last, so that a refused call claims nothing.
  if (chip() == Chip::kA2 && call.comm_mode != "aiv") claim_only_communicator(communicator);
  if (call.op == FusedOp::kAllReduce && call.comm_mode) claim_only_engine(*communicator, *call.comm_mode);
}

void check_bias_values(const FusedCall& call) {
  if (!call.bias || call.op == FusedOp::kAllReduce || chip() == Chip::kA5) return;
  // RS2 allows any bias with "aiv".
  require(std::ranges::count(call.bias->read(), 0.0) == call.bias->count(),
          "the bias must be all zeros (RS1, AG1, PyRS, PyAG)");
}

}  // namespace stand_in
