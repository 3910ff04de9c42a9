// Which of torch_npu's ops for one device may be called: on which chip, from which CANN release, and in which types.
// rules.h says the same of the ops that also communicate. That a symbol exists proves nothing, since one library serves
// all chips, and a kernel may accept an argument that it does not read.
//
// The rows follow each op's list of chips (op_host/*_def.cpp, and the table atop its page), its checks (op_api/) and
// its kernel: in hicann/ops-nn at v8.5.0, v9.0.0, v9.0.1, v9.1.0 and v9.2.0-beta.1, and for the last four in
// hicann/ops-transformer. Where they disagree, the stricter holds. Releases before 8.5 have no public source, so there
// the entry point must exist.
#pragma once

#include <c10/core/ScalarType.h>

#include <array>
#include <span>

#include "comm/backends/ascend/contract.h"

namespace flashcomm::ascend {

struct Kernel {
  const char* op;
  const char* entry;    // the ACLNN function that it needs; null if torch_npu finds one in every release
  const char* package;  // of CANN, whose release counts
  std::span<const at::ScalarType> types;  // of the floating-point input, or else of the result
  int64_t on_a5_since;                    // the A2 and A3 have it in every release that has the entry
};

namespace table {

inline constexpr std::array k16Bit{at::kHalf, at::kBFloat16};
inline constexpr std::array kFloats{at::kHalf, at::kBFloat16, at::kFloat};
constexpr const char *kNn = "ops_nn", *kTransformer = "ops_transformer";
constexpr int64_t k900 = version(9, 0, 0), k910 = version(9, 1, 0), k920 = version(9, 2, 0);

// clang-format off
inline constexpr Kernel
  kRmsNorm        {"npu::npu_rms_norm",                   "aclnnRmsNorm",                  kNn,          kFloats, k900},
  kAddRmsNorm     {"npu::npu_add_rms_norm",               "aclnnAddRmsNorm",               kNn,          kFloats, k900},
  kGemmaRmsNorm   {"npu::npu_gemma_rms_norm",             "aclnnGemmaRmsNorm",             kNn,          kFloats, k920},
  // Before 9.1 an A5 runs the next two without their beta, and reports no error.
  kNormToDynamic  {"npu::npu_add_rms_norm_dynamic_quant", "aclnnAddRmsNormDynamicQuantV2", kNn,          k16Bit,  k910},
  kNormToStatic   {"npu::npu_add_rms_norm_quant",         "aclnnAddRmsNormQuantV2",        kNn,          k16Bit,  k920},
  kQuantize       {"npu::npu_quantize",                   "aclnnQuantize",                 kNn,          kFloats, k900},
  kDynamicQuant   {"npu::npu_dynamic_quant",              nullptr,                         kNn,          k16Bit,  k900},
  kQuantMatmul    {"npu::npu_quant_matmul",               nullptr,                         kNn,          k16Bit,  k900},
  kWeightQuant    {"npu::npu_weight_quant_batchmatmul",   "aclnnWeightQuantBatchMatmulV2", kNn,          k16Bit,  k900},
  kSwiGlu         {"npu::npu_swiglu",                     "aclnnSwiGlu",                   kNn,          kFloats, k900},
  kRotary         {"npu::npu_rotary_mul",                 nullptr,                         kTransformer, kFloats, k900},
  kRouting        {"npu::npu_moe_init_routing_v2",        "aclnnMoeInitRoutingV3",         kTransformer, kFloats, k900},
  kGroupedMatmul  {"npu::npu_grouped_matmul",             nullptr,                         kTransformer, kFloats, k900},
  kUnpermute      {"npu::npu_moe_token_unpermute",        "aclnnMoeTokenUnpermute",        kTransformer, kFloats, k900};
// clang-format on

}  // namespace table
}  // namespace flashcomm::ascend
