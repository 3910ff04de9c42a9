// The residual and norm of one rank, on any device.
#pragma once

#include "compute/local_mm.h"
#include "compute/operands.h"

namespace flashcomm {

// The RMS norm over the last dimension of x + norm.residual, times norm.weight; and that sum.
Results local_add_rms_norm(const at::Tensor& x, const Norm& norm);

struct NormOptions {
  at::Tensor bias = {};   // is added to the result
  bool quantize = false;  // for an x that is a matrix
  InputRange range = {};  // by which it is quantised
};

struct Normed {
  at::Tensor values = {};
  at::Tensor scale = {};     // of each row, if the values are int8
  at::Tensor residual = {};  // what was normed
};

// The same with options, in one launch where an accelerator has the kernel. `norm.residual` may be undefined.
Normed local_norm(const at::Tensor& x, const Norm& norm, const NormOptions& options = {});

}  // namespace flashcomm
