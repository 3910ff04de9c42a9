#pragma once

#include <cstdint>

namespace flashcomm {

// The element types of the kernels. Sums take only the floating ones.
enum class Dtype : int32_t { kFloat32, kBFloat16, kFloat16, kInt8 };

constexpr int64_t size_of(Dtype dtype) {
  return dtype == Dtype::kFloat32 ? 4 : dtype == Dtype::kInt8 ? 1 : 2;
}

// With a longer K, an int8 matmul could overflow its int32 sums.
constexpr int64_t kMaxInt8Depth = (int64_t{1} << 17) - 1;

}  // namespace flashcomm
