// The CPU's matmul of a packed weight. As a tensor, that is uint8 with a row for each output feature; the bytes of a
// row are not that feature's, so it is never cut.
#pragma once

#include <ATen/core/Tensor.h>

#include "weights/packed.h"

namespace flashcomm::cpu {

inline bool is_packed(const at::Tensor& weight) {
  return weight.scalar_type() == at::kByte;
}

void check_runs_packed(const at::Tensor& weight);

// Of a weight as a layer holds it. Throws if it is not one.
packed::Weight packed_of(const at::Tensor& weight);

// `args.n` output features from `first` on; `args.weight` is not read. x is rounded to int8 in blocks of 32.
void packed_matmul(const kernels::Matmul& args, const packed::Weight& weight, int64_t first);

}  // namespace flashcomm::cpu
