#pragma once

#include <cstdint>

namespace flashcomm {

// The element types that sums and matmuls work in.
enum class Dtype : int32_t { kFloat32, kBFloat16, kFloat16 };

constexpr int64_t size_of(Dtype dtype) {
  return dtype == Dtype::kFloat32 ? 4 : 2;
}

}  // namespace flashcomm
