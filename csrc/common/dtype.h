#pragma once

#include <cstdint>

namespace flashcomm {

// The element types of the kernels. Sums take only the floating ones. kPacked is the bytes of weights/packed.h.
enum class Dtype : int32_t { kFloat32, kBFloat16, kFloat16, kInt8, kPacked };

constexpr int64_t size_of(Dtype dtype) {
  return dtype == Dtype::kFloat32 ? 4 : dtype == Dtype::kBFloat16 || dtype == Dtype::kFloat16 ? 2 : 1;
}

// With a longer K, an int8 matmul could overflow its int32 sums.
constexpr int64_t kMaxInt8Depth = (int64_t{1} << 17) - 1;

}  // namespace flashcomm
