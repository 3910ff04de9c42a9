// torch_npu's own int8 ops, for the work of one rank. Each `takes_` function is false for tensors that are not on an
// NPU.
#pragma once

#include "compute/operands.h"

namespace flashcomm::ascend {

bool takes_quantize(const at::Tensor& x);
std::tuple<at::Tensor, at::Tensor> quantize(const at::Tensor& x);

bool takes_int8_mm(const Operands& operands);
// Without the bias.
at::Tensor int8_mm(const Operands& operands);

}  // namespace flashcomm::ascend
