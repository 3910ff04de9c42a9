// What the tests of the kernels share.
#pragma once

#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <cstring>
#include <memory>
#include <random>
#include <vector>

#include "kernels/kernels.h"

namespace flashcomm::kernels {

inline constexpr Dtype kDtypes[] = {Dtype::kFloat32, Dtype::kBFloat16, Dtype::kFloat16};

// The value of a 16-bit pattern, by the definition of its format.
inline double decode(Dtype dtype, uint16_t bits) {
  if (dtype == Dtype::kBFloat16) return std::bit_cast<float>(uint32_t{bits} << 16);
  const int exponent = (bits >> 10) & 31, fraction = bits & 1023;
  const double special = fraction == 0 ? INFINITY : NAN;
  const double finite = exponent == 0 ? std::ldexp(fraction, -24) : std::ldexp(1024 + fraction, exponent - 25);
  return (bits >> 15 != 0 ? -1 : 1) * (exponent == 31 ? special : finite);
}

inline double half_ulp(Dtype dtype) {
  return dtype == Dtype::kFloat32 ? 0x1p-24 : dtype == Dtype::kBFloat16 ? 0x1p-8 : 0x1p-11;
}

// Random values of magnitude 0.5 to 2, in an allocation that ends with the last of them.
class Matrix {
 public:
  Matrix(Dtype dtype, int64_t rows, int64_t cols) : dtype_(dtype), stride_(cols + 3) {
    static std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed)
    const int64_t count = (rows - 1) * stride_ + cols;
    bytes_.resize(std::max<int64_t>(count * size_of(dtype), 1));
    for (int64_t i = 0; i < count; ++i) {
      const uint32_t wide = 0x3f000000 | (random() & 0x80ffffff);
      const uint16_t narrow = dtype == Dtype::kBFloat16 ? wide >> 16 : 0x3800 | (random() & 0x87ff);
      std::memcpy(&bytes_[i * size_of(dtype)], dtype == Dtype::kFloat32 ? static_cast<const void*>(&wide) : &narrow,
                  size_of(dtype));
    }
  }

  Input input() const { return {bytes_.data(), stride_, dtype_}; }
  Output output() { return {bytes_.data(), stride_, dtype_}; }
  double at(int64_t row, int64_t col) const {
    const void* element = input().from(row, col).data;
    if (dtype_ == Dtype::kFloat32) return *static_cast<const float*>(element);
    return decode(dtype_, *static_cast<const uint16_t*>(element));
  }

 private:
  Dtype dtype_;
  int64_t stride_;
  std::vector<char> bytes_;
};

class EachBuild : public testing::TestWithParam<Kernels> {};

// Of exactly the size that is asked for, and full of NaN.
inline std::unique_ptr<void, void (*)(void*)> scratch_of(int64_t bytes) {
  void* scratch = nullptr;
  EXPECT_EQ(posix_memalign(&scratch, 64, bytes), 0);
  return {std::memset(scratch, 0xff, bytes), free};
}

}  // namespace flashcomm::kernels
