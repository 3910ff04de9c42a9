// The two steps of a decoder layer that pair the halves of each row.
#pragma once

#include <ATen/core/Tensor.h>

#include "kernels/kernels.h"

namespace flashcomm {

// activation(gate) * up, where each row of the contiguous matrix x is gates and then ups. On any device.
at::Tensor local_gate(const at::Tensor& x, kernels::Activation activation = kernels::Activation::kSilu);

// The rotary embedding of x, which is [batch, length, heads, width], on an accelerator. `cos` and `sin` have its type,
// and are [batch or 1, length, 1, width].
at::Tensor rotate_on_device(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin);

}  // namespace flashcomm
