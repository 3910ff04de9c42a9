#pragma once

#include "tensor.h"

namespace stand_in {

// Writes `values`, which have the shape of `out`, as int8 with a scale for each row.
void quantize_rows(Values values, const Tensor& out, const Tensor& scales);

}  // namespace stand_in
