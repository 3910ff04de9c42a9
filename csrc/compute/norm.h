// The residual and norm of one rank, on any device.
#pragma once

#include "compute/operands.h"

namespace flashcomm {

// The RMS norm over the last dimension of x + norm.residual, times norm.weight; and that sum.
Results local_add_rms_norm(const at::Tensor& x, const Norm& norm);

}  // namespace flashcomm
