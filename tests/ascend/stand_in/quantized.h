#pragma once

#include <optional>

#include "tensor.h"

namespace stand_in {

// Writes `values`, which have the shape of `out`, as int8 with a scale for each row.
void quantize_rows(Values values, const Tensor& out, const Tensor& scales);

// Writes values / scales + offsets to the int8 `out`, rounded and saturated. Both vectors run along its rows.
void quantize_by(Values values, const Tensor& scales, const std::optional<Tensor>& offsets, const Tensor& out);

}  // namespace stand_in
