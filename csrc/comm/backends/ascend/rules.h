// The contract, as data. Where the vendor's documents disagree, the stricter holds. Each rule names its sources:
//
//   aclnn*   hicann/ops-transformer at b01d25b2a7ea, mc2/<op>/docs/<name>.md
//   npu_*    Ascend/op-plugin at 517f2e7d0f20, docs/zh/custom_APIs/torch_npu/torch_npu-<name>.md
//   xLLM     xLLM-AI/xllm at 3906f5a91, docs/src/content/docs/en/features/
//   vllm-ascend  its release 0.35.0rc1, unless another is named
#pragma once

#include <limits>

#include "comm/backends/ascend/contract.h"

namespace flashcomm::ascend {

// What a rule measures of a request. The yes-or-no ones are 1 or 0.
enum class Measure {
  kCalls,  // always 1
  kIs16Bit,
  kIs16BitOrInt8,
  kK,
  kInt8InnerSize,  // the longest contiguous dimension of an int8 operand; 0 for other types
  kMaxDimension,
  kMinDimension,
  kRanks,
  kRanksArePowerOfTwo,
  kUnevenShards,
  kPlainStrides,
  kNzWeight,
  kPaddedMebibytes,  // of the whole matrix that travels
  kToolkit,
  kOpsTransformer,
  kOpsTransformerUnlessAsked,  // has no bound if the caller named the mode
  kLinks,
  kHcclBufferMb,
  kAllReduceTakesMode,
  kAiCpuTaken,
  kChangesAllReduceMode,
};

// A call on one of `chips`, with one of `collectives`, launched with one of `modes`, must measure from `min` to `max`.
struct Rule {
  unsigned chips;
  unsigned collectives;
  unsigned modes;
  Measure measure;
  int64_t min;
  int64_t max;
  const char* text;
};

template <typename Enum>
constexpr unsigned bit(Enum value) {
  return 1U << static_cast<unsigned>(value);
}

namespace rules {

using enum Measure;
constexpr unsigned kA2 = bit(Chip::kA2), kA3 = bit(Chip::kA3), kA5 = bit(Chip::kA5), kA2A3 = kA2 | kA3;
constexpr unsigned kScatter = bit(Collective::kReduceScatter), kGather = bit(Collective::kAllGather);
constexpr unsigned kSharded = kScatter | kGather, kAllReduce = bit(Collective::kAllReduce);
// With no mode, torch_npu takes the AI CPU.
constexpr unsigned kAiv = bit(CommMode::kAiv), kCcu = bit(CommMode::kCcu);
constexpr unsigned kAiCpu = bit(CommMode::kAiCpu) | bit(CommMode::kNone), kNamed = ~bit(CommMode::kNone);
constexpr unsigned kAll = ~0U;
constexpr int64_t kNoMax = std::numeric_limits<int64_t>::max();

// The first rule that a call breaks is the one reported.
constexpr Rule kTable[] = {
    // What exists.
    {bit(Chip::kUnknown), kAll, kAll, kCalls, 0, 0,
     "the chips are not all A2, all A3 or all A5 (product tables of aclnnMatmulReduceScatter and its kin)"},
    {kA3, kAllReduce, kAll, kCalls, 0, 0, "an A3 has no fused all-reduce (aclnnMatmulAllReduce)"},
    {kA2A3, kAll, kCcu, kCalls, 0, 0, "ccu needs an A5 (aclnnMatmulReduceScatterV2, aclnnMatmulAllReduceV3)"},
    {kA5, kAll, kAiv, kCalls, 0, 0, "an A5 has no aiv mode (aclnnMatmulReduceScatterV2, aclnnMatmulAllReduceV3)"},
    {kA2, kAllReduce, kAiv, kCalls, 0, 0, "an A2 fuses all-reduce on the AI CPU only (aclnnMatmulAllReduceV3)"},

    // Links.
    {kA2, kAll, kAll, kLinks, static_cast<int64_t>(Links::kUnknownInOneHost), kNoMax,
     "an A2 fuses only in one host, with HCCS between all devices (npu_mm_reduce_scatter_base, "
     "npu_mm_all_reduce_base)"},
    {kA5, kAll, kCcu, kLinks, static_cast<int64_t>(Links::kPcie), kNoMax,
     "ccu works only in one host (aclnnAllGatherMatmulV2)"},

    // Software.
    {kAll, kAll, kAll, kToolkit, release_candidate(8, 0, 2), kNoMax,
     "fused ops need CANN 8.0.RC2 or later (npu_mm_reduce_scatter_base, aclnnMatmulAllReduceV3)"},
    {kA2A3, kSharded, kAiv, kOpsTransformer, release_candidate(8, 3, 1), kNoMax,
     "aiv needs CANN 8.3.RC1 or later (the oldest on which vllm-ascend, in 0.11, used it)"},
    {kA2A3, kSharded, kAiv, kOpsTransformerUnlessAsked, version(9, 1, 0), kNoMax,
     "aiv lacks a fix before ops-transformer 9.1.0, so only comm_mode=aiv selects it (xLLM's flashcomm.md)"},
    {kA2A3, kSharded, kAiv, kHcclBufferMb, 200, kNoMax,
     "aiv needs an HCCL buffer of 200 MB or more, by HCCL_BUFFSIZE or the group's hccl_buffer_size "
     "(aclnnMatmulReduceScatterV2)"},
    {kA5, kAllReduce, kNamed, kAllReduceTakesMode, 1, 1,
     "this torch_npu or toolkit takes no comm_mode for all-reduce (op-plugin's MatmulAllReduceBaseKernelNpuOpApi.cpp)"},

    // Types.
    {kAll, kAll, kAll, kIs16BitOrInt8, 1, 1,
     "fused ops take float16, bfloat16, or int8 with a 16-bit result (npu_mm_reduce_scatter_base, "
     "npu_mm_all_reduce_base)"},
    {kA2A3, kSharded, kAiCpu, kIs16Bit, 1, 1, "int8 needs aiv (npu_mm_reduce_scatter_base, npu_all_gather_base_mm)"},
    {kA5, kAll, kAll, kIs16Bit, 1, 1,
     "on an A5 only 16-bit types are fused (aclnnMatmulReduceScatterV2; npu_mm_all_reduce_base has int8 for A2 only)"},

    // Group size.
    {kAll, kAll, kAll, kRanksArePowerOfTwo, 1, 1,
     "the group size must be a power of two (npu_mm_reduce_scatter_base, aclnnMatmulAllReduce)"},
    {kA2, kSharded, kAll, kRanks, 2, 8,
     "an A2 fuses on 2, 4 or 8 ranks (npu_mm_reduce_scatter_base, npu_all_gather_base_mm)"},
    {kA3, kSharded, kAiv, kRanks, 2, 8,
     "aiv needs 2, 4 or 8 ranks (aclnnMatmulReduceScatterV2, aclnnAllGatherMatmulV2)"},
    {kA3 | kA5, kSharded, kAll, kRanks, 2, 32,
     "torch_npu fuses on 2 to 32 ranks (op-plugin's MatmulReduceScatterBaseKernelNpuOpApi.cpp)"},
    {kA2, kAllReduce, kAll, kRanks, 1, 8, "an A2 fuses all-reduce on 1, 2, 4 or 8 ranks (aclnnMatmulAllReduce)"},
    {kA5, kAllReduce, kAll, kRanks, 1, 64, "an A5 fuses all-reduce on up to 64 ranks (aclnnMatmulAllReduceV3)"},

    // Shapes. Uneven shards come first: past that rule, K and N are the same on all ranks.
    {kAll, kAll, kAll, kUnevenShards, 0, 0, "the shards differ in size or format (no document allows that)"},
    {kAll, kSharded, kAll, kK, 256, 65534,
     "K must be from 256 to 65534 (npu_mm_reduce_scatter_base, npu_all_gather_base_mm)"},
    {kA2A3, kSharded, kAiv, kMinDimension, 1, kNoMax, "aiv takes no empty input (aclnnMatmulReduceScatterV2)"},
    {kA2, kAllReduce, kAll, kMinDimension, 1, kNoMax,
     "an A2's all-reduce takes no empty input (npu_mm_all_reduce_base)"},
    {kAll, kAllReduce, kAll, kMaxDimension, 0, 2147483647, "T, K and N must fit 32 bits (aclnnMatmulAllReduceV3)"},
    {kA2, kAllReduce, kAll, kInt8InnerSize, 0, 65535, "int8 rows must be at most 65535 long (npu_mm_all_reduce_base)"},
    {kA5, kScatter, kAll, kPaddedMebibytes, 0, int64_t{16} * 256,
     "an A5 reduce-scatters at most 16 x 256 MB (aclnnMatmulReduceScatterV2)"},
    {kA5, kGather, kAll, kPaddedMebibytes, 0, int64_t{63} * 256,
     "an A5 gathers at most 63 x 256 MB (aclnnAllGatherMatmulV2)"},

    // The weight's layout.
    {kAll, kAll, kAll, kPlainStrides, 1, 1,
     "w must be contiguous or an exact transpose (aclnnMatmulReduceScatterV2, aclnnMatmulAllReduceV3)"},
    // aclnnAllGatherMatmulV2 lists only ND, but torch_npu allows NZ, and vllm-ascend's ops/agmm.py passes it.
    {kAll, kSharded, ~kAiv, kNzWeight, 0, 0,
     "an NZ weight needs aiv (npu_mm_reduce_scatter_base, npu_all_gather_base_mm)"},
    {kAll, kAllReduce, kAll, kNzWeight, 0, 0, "all-reduce takes no NZ weight (aclnnMatmulAllReduceV3)"},

    // What earlier calls have settled.
    {kA2, kAll, kAiCpu, kAiCpuTaken, 0, 0,
     "on an A2 all ai_cpu ops must use one communicator, and another group has it (npu_mm_reduce_scatter_base)"},
    {kA5, kAllReduce, kAll, kChangesAllReduceMode, 0, 0,
     "a communicator keeps the comm_mode of its first fused all-reduce (aclnnMatmulAllReduceV3)"},
};

}  // namespace rules
}  // namespace flashcomm::ascend
