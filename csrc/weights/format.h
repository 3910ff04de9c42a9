// The formats in which a weight can be held. The matmuls and the decoder ask a weight's row here, and name no format.
#pragma once

#include <algorithm>
#include <array>

#include "kernels/kernels.h"

namespace flashcomm {

struct Format {
  using Matmul = decltype(&kernels::Kernels::dot_matmul);

  Dtype stored;
  bool quantizes_x = false;  // its matmuls take x as int8, with a scale for each row
  bool aten_multiplies = true;
  int64_t few_rows = 24;  // with more, enough of the lanes of a panel are filled
  Matmul for_few_rows = &kernels::Kernels::dot_matmul;
  Matmul for_many_rows = &kernels::Kernels::panel_matmul;
};

inline constexpr std::array kFormats = {
    Format{.stored = Dtype::kFloat32},
    Format{.stored = Dtype::kBFloat16},
    Format{.stored = Dtype::kFloat16},
    // W8A8, with an fp32 scale for each output feature. On most CPUs ATen's int8 matmul is slower than its fp32 one.
    Format{.stored = Dtype::kInt8, .quantizes_x = true, .aten_multiplies = false},
    // It names its own encodings, each a row of kernels::kEncodings, which `packed_matmul` serves for any number of
    // rows.
    Format{.stored = Dtype::kPacked, .aten_multiplies = false, .for_few_rows = nullptr, .for_many_rows = nullptr},
};

constexpr const Format& format_of(Dtype stored) {
  return *std::ranges::find(kFormats, stored, &Format::stored);
}

}  // namespace flashcomm
