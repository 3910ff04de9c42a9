// Every build's packed matmul against float64 sums of the values that the weight reads back. The Python tests hold
// those values to the gguf package's.
#include "weights/packed.h"

#include <numeric>

#include "each_build.h"
#include "weights/sources.h"

namespace flashcomm::kernels {
namespace {

constexpr int64_t kRows = 87, kCols = 300, kBlocks = 11;  // five strips and a part; a group of 3 blocks, and one of 8

class EachPackedBuild : public testing::TestWithParam<PackedKernels> {};
INSTANTIATE_TEST_SUITE_P(Kernels, EachPackedBuild,
                         testing::ValuesIn(available_packed().begin(), available_packed().end()),
                         [](const auto& build) { return build.param.name; });

// Random codes, or all the largest, or all the least. Its columns start 13 places into the first block.
class RandomWeight {
 public:
  explicit RandomWeight(int32_t number) : order_(kBlocks * kBlockWidth, -1) {
    static std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed)
    const Encoding& encoding = kEncodings.at(number);
    std::iota(order_.begin() + 13, order_.begin() + 13 + kCols, 0);
    const packed::Run run{number, kRows};
    const std::vector<int64_t> groups = {0, 0, 0, 1, 1, 1, 1, 1, 1, 1, 1};
    const packed::Layout layout = packed::lay_out({&run, 1}, kCols, groups, order_);
    bytes_ = layout.header;
    bytes_.resize(layout.bytes, 0xff);
    const auto next = [&] { return static_cast<uint32_t>(random()); };
    const auto half = [&] { return static_cast<uint16_t>(0x2c00 | (next() & 0x83ff)); };
    const auto scale = [&]() -> uint32_t {
      if (encoding.scale == Dtype::kFloat16) return half();
      return (0x3d800000 | (next() & 0x807fffff)) >> (encoding.scale == Dtype::kBFloat16 ? 16 : 0);
    };
    const uint32_t top = (1U << encoding.bits) - 1;
    for (int64_t row = 0; row < kRows; ++row) {
      std::vector<packed::Block> blocks(kBlocks);
      const uint16_t group[] = {half(), half()};
      for (packed::Block& block : blocks) {
        block = {.parameters = {scale(), encoding.scaling == Scaling::kZero ? next() & top : scale()},
                 .group = {group[0], group[1]}};
        for (uint32_t& quad : block.quads) quad = (row == 5 ? 0 : row == 6 ? ~0U : next()) & top * 0x01010101;
      }
      get().write_row(row, blocks.data());
    }
  }

  packed::Weight get() const { return {bytes_.data(), std::ssize(bytes_), kRows}; }

 private:
  std::vector<int32_t> order_;
  std::vector<uint8_t> bytes_;
};

Matrix multiply(const PackedKernels& build, const packed::Weight& weight, Input x, int64_t m, int64_t first, int64_t n,
                const Matrix& bias) {
  std::vector<InputBlock> blocks(m * kBlocks);
  build.quantize({x, weight.order(), blocks.data(), m, m, kCols, kBlocks});
  const packed::Weight::Strips run = weight.strips_of(0);
  Matrix out(bias.input().dtype, m, n);
  build.matmul({blocks.data(), run.encoding, run.data, run.bytes, weight.opens_group(), kBlocks, first,
                bias.input().from(0, first).data, out.output(), m, n});
  return out;
}

TEST_P(EachPackedBuild, RoundsEachBlockOfXToItsOwnScale) {
  for (const Dtype dtype : kDtypes) {
    const Matrix x(dtype, 3, 70);
    std::vector<InputBlock> blocks(9);
    GetParam().quantize({x.input(), nullptr, blocks.data(), 3, 3, 70, 3});
    for (int64_t index = 0; index < 9; ++index) {
      const InputBlock& block = blocks[index];
      double sums[2] = {};
      int largest = 0;
      for (int64_t place = 0, col = index / 3 * kBlockWidth; place < kBlockWidth; ++place, ++col) {
        const double value = double{block.scale} * block.codes[place];
        EXPECT_NEAR(value, col < 70 ? x.at(index % 3, col) : 0, 0.5001 * block.scale);
        sums[place / 16] += value;
        largest = std::max(largest, std::abs(block.codes[place]));
      }
      EXPECT_EQ(largest, 127);
      EXPECT_NEAR(block.halves[0], sums[0], 1e-5);
      EXPECT_NEAR(block.halves[1], sums[1], 1e-5);
      EXPECT_NEAR(block.sum, sums[0] + sums[1], 1e-5);
    }
  }
}

TEST_P(EachPackedBuild, MultipliesEveryEncoding) {
  // Whole numbers whose blocks all reach 127, so that rounding loses nothing. Two rows would overflow a narrow sum.
  constexpr int64_t kTokens = 5;
  std::vector<float> x(kTokens * kCols);
  for (int64_t i = 0; i < std::ssize(x); ++i) {
    x[i] = static_cast<float>(i < kCols ? 127 : i < 2 * kCols || i % 7 == 0 ? -127 : i * 37 % 255 - 127);
  }
  const Matrix bias(Dtype::kFloat32, 1, kRows);
  for (int32_t encoding = 0; encoding < std::ssize(kEncodings); ++encoding) {
    const RandomWeight weight(encoding);
    const Matrix out = multiply(GetParam(), weight.get(), {x.data(), kCols}, kTokens, 0, kRows, bias);
    std::vector<float> values(kCols);
    for (int64_t col = 0; col < kRows; ++col) {
      weight.get().read_row(col, values.data());
      for (int64_t row = 0; row < kTokens; ++row) {
        double sum = bias.at(0, col), size = 1;
        for (int64_t k = 0; k < kCols; ++k) {
          sum += double{x[row * kCols + k]} * values[k];
          size += std::abs(x[row * kCols + k] * values[k]);
        }
        ASSERT_NEAR(out.at(row, col), sum, 1e-5 * size) << kEncodings.at(encoding).name << ' ' << row << ' ' << col;
      }
    }
  }
}

TEST_P(EachPackedBuild, AnElementDoesNotDependOnWhatElseIsMultiplied) {
  for (int32_t encoding = 0; encoding < std::ssize(kEncodings); ++encoding) {
    const Dtype dtype = kDtypes[encoding % 3];
    const RandomWeight weight(encoding);
    const Matrix x(dtype, kPackedRows, kCols), bias(dtype, 1, kRows);
    const Matrix all = multiply(GetParam(), weight.get(), x.input(), kPackedRows, 0, kRows, bias);
    const Matrix one = multiply(GetParam(), weight.get(), x.input().from(kPackedRows - 1, 0), 1, 19, 43, bias);
    for (int64_t col = 0; col < 43; ++col) {
      ASSERT_EQ(one.at(0, col), all.at(kPackedRows - 1, 19 + col)) << kEncodings.at(encoding).name;
    }
  }
}

TEST_P(EachPackedBuild, WhatIsNotFiniteInXReachesItsOwnRow) {
  std::vector<float> x(3 * kCols, 0.0F);
  x[40] = NAN;
  x[kCols + 299] = INFINITY;
  const Matrix bias(Dtype::kFloat32, 1, kRows);
  const Matrix out = multiply(GetParam(), RandomWeight(0).get(), {x.data(), kCols}, 3, 0, kRows, bias);
  EXPECT_TRUE(std::isnan(out.at(0, 7)));
  EXPECT_FALSE(std::isfinite(out.at(1, 7)));
  EXPECT_EQ(out.at(2, 7), bias.at(0, 7));
}

TEST(PackedWeight, RefusesBytesThatAreNotAWholeOne) {
  const packed::Run run{0, 20};
  const std::vector<int64_t> groups = {0, 0};
  packed::Layout layout = packed::lay_out({&run, 1}, 64, groups, {});
  std::vector<uint8_t>& bytes = layout.header;
  bytes.resize(layout.bytes);
  EXPECT_EQ(packed::Weight(bytes.data(), layout.bytes, 20).cols(), 64);
  EXPECT_THROW(packed::Weight(bytes.data(), layout.bytes - 1, 20), std::invalid_argument);
  EXPECT_THROW(packed::Weight(bytes.data(), layout.bytes, 19), std::invalid_argument);
  EXPECT_THROW(packed::Weight(bytes.data() + 64, layout.bytes - 64, 20), std::invalid_argument);
}

TEST(PackedWeight, QuantisingKeepsZerosConstantsAndNan) {
  const auto round_trip = [](float value) {
    const std::vector<float> values(kBlockWidth, value);
    const packed::Block block = packed::quantize_block(values.data(), 4);
    return decode(Dtype::kBFloat16, block.parameters[0]) *
           (static_cast<double>(block.quads[0] & 255) - block.parameters[1]);
  };
  EXPECT_EQ(round_trip(0), 0);
  for (const float value : {1e-20F, -3.0F, 1e15F}) EXPECT_NEAR(round_trip(value), value, std::abs(value) / 200);
  EXPECT_TRUE(std::isnan(round_trip(NAN)));
  EXPECT_TRUE(std::isnan(round_trip(INFINITY)));
}

}  // namespace
}  // namespace flashcomm::kernels
