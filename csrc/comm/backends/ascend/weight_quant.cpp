#include "comm/backends/ascend/weight_quant.h"

#include <ATen/ops/cat.h>

#include "comm/backends/ascend/torch_npu.h"
#include "common/rows.h"

namespace flashcomm::ascend {

std::optional<at::Tensor> weight_quant_mm(const at::Tensor& x, const at::Tensor& codes, const at::Tensor& scales) {
  constexpr int64_t kMostFeatures = 65535, kGroup = 32;
  if (!serves<table::kWeightQuant>(x) || x.size(1) > kMostFeatures) return {};
  const int64_t rows = codes.size(0), step = even_piece(rows, kMostFeatures, 64);
  std::vector<at::Tensor> pieces;
  for (int64_t first = 0; first < rows; first += step) {
    at::Tensor own = codes.slice(0, first, first + step);
    // Of a part of some int32 words, torch_npu does not see that it is transposed, and CANN would misread its offset.
    if (own.scalar_type() == at::kInt && own.nbytes() < own.storage().nbytes()) own = own.clone();
    const at::Tensor pair = scales.slice(1, first, first + step);
    pieces.push_back(call(table::kWeightQuant.op, {{"x", x.contiguous()},
                                                   {"weight", own.t()},
                                                   {"antiquant_scale", pair[0].t()},
                                                   {"antiquant_offset", pair[1].t()},
                                                   // One group must be given as a scale for each channel.
                                                   {"antiquant_group_size", x.size(1) > kGroup ? kGroup : 0}})
                         .front()
                         .toTensor());
  }
  return pieces.size() == 1 ? pieces[0] : at::cat(pieces, 1);
}

}  // namespace flashcomm::ascend
