// The int8 wire in every build of the kernels that this CPU can run.
#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <cstring>
#include <random>
#include <vector>

#include "kernels/kernels.h"

namespace flashcomm::kernels {
namespace {

constexpr int64_t kRows = 3, kParts = 2;

int64_t bytes_for(int64_t cols) {
  return (cols + kWireBlock - 1) / kWireBlock * kWireBlockBytes;
}

// `values` holds kParts matrices of kRows rows.
std::vector<int8_t> encoded(const Kernels& build, const std::vector<float>& values, int64_t cols) {
  std::vector<int8_t> bytes(kParts * kRows * bytes_for(cols));
  build.wire_encode({{values.data(), cols}, bytes.data(), kParts * kRows, cols});
  return bytes;
}

std::vector<float> summed(const Kernels& build, const std::vector<int8_t>& bytes, int64_t cols) {
  std::vector<float> out(kRows * cols);
  build.wire_sum({bytes.data(), kParts, kRows * bytes_for(cols), nullptr, {out.data(), cols}, kRows, cols});
  return out;
}

std::vector<float> noise(int64_t cols) {
  std::mt19937 random(cols);
  std::vector<float> values(kParts * kRows * cols);
  for (float& value : values) value = std::normal_distribution<float>()(random);
  return values;
}

TEST(Wire, SumsAreCloseAndEveryBuildGivesTheSameBits) {
  for (const int64_t cols : {1, 31, 64, 65, 200}) {
    std::vector<float> values = noise(cols);
    values[cols - 1] = -INFINITY;
    values[(kRows + 1) * cols] = NAN;
    const std::vector<int8_t> bytes = encoded(best(), values, cols);
    const std::vector<float> sums = summed(best(), bytes, cols);
    for (int64_t i = 0; i < kRows * cols; ++i) {
      const double expected = double{values[i]} + values[kRows * cols + i];
      EXPECT_TRUE(std::isnan(expected) ? std::isnan(sums[i])
                                       : sums[i] == expected || std::abs(sums[i] - expected) < 0.04)
          << sums[i] << " for " << expected;
    }
    for (const Kernels& build : available()) {
      EXPECT_EQ(encoded(build, values, cols), bytes) << build.name;
      const std::vector<float> theirs = summed(build, bytes, cols);
      EXPECT_EQ(std::memcmp(theirs.data(), sums.data(), sums.size() * sizeof(float)), 0) << build.name;
    }
  }
}

TEST(Wire, ABlockIsRotatedBySylvestersHadamardMatrix) {
  for (unsigned position = 0; position < kWireBlock; ++position) {
    std::vector<float> values(kParts * kRows * kWireBlock);
    values[position] = 127 * kWireBlock;
    const std::vector<int8_t> bytes = encoded(best(), values, kWireBlock);
    for (unsigned i = 0; i < kWireBlock; ++i) EXPECT_EQ(bytes[i], std::popcount(i & position) % 2 != 0 ? -127 : 127);
  }
}

}  // namespace
}  // namespace flashcomm::kernels
