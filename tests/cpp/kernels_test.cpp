// Every build of the kernels that this CPU can run, against double precision.
#include <numeric>

#include "each_build.h"

namespace flashcomm::kernels {
namespace {

INSTANTIATE_TEST_SUITE_P(Kernels, EachBuild, testing::ValuesIn(available().begin(), available().end()),
                         [](const auto& build) { return build.param.name; });

TEST_P(EachBuild, WidensEverySixteenBitPattern) {
  std::vector<uint16_t> patterns(1 << 16);
  std::iota(patterns.begin(), patterns.end(), 0);
  std::vector<float> wide(patterns.size());
  for (const Dtype dtype : {Dtype::kBFloat16, Dtype::kFloat16}) {
    GetParam().sum({.first_part = {patterns.data(), 0, dtype}, .out = {wide.data()}, .rows = 1, .cols = 1 << 16});
    for (const uint16_t bits : patterns) {
      const double value = decode(dtype, bits);
      ASSERT_TRUE(std::isnan(value) ? std::isnan(wide[bits]) : wide[bits] == value) << bits;
    }
  }
}

TEST_P(EachBuild, RoundsToNearestEven) {
  for (const Dtype dtype : {Dtype::kBFloat16, Dtype::kFloat16}) {
    const auto narrow = [&](float value) {
      uint16_t bits = 0;
      GetParam().sum({.first_part = {&value}, .out = {&bits, 0, dtype}, .rows = 1, .cols = 1});
      return bits;
    };
    const int infinity = dtype == Dtype::kBFloat16 ? 0x7f80 : 0x7c00;
    for (int bits = 0; bits < infinity; ++bits) {
      const double low = decode(dtype, bits);
      const double gap = bits + 1 < infinity ? decode(dtype, bits + 1) - low : low - decode(dtype, bits - 1);
      const auto tie = static_cast<float>(low + gap / 2);
      ASSERT_EQ(narrow(std::nextafter(tie, 0.0F)), bits);
      ASSERT_EQ(narrow(-tie), 0x8000 | (bits + bits % 2));
      ASSERT_EQ(narrow(std::nextafter(tie, INFINITY)), bits + 1);
    }
    EXPECT_EQ(narrow(INFINITY), infinity);
    EXPECT_TRUE(std::isnan(decode(dtype, narrow(std::bit_cast<float>(0x7fffffff)))));
    EXPECT_TRUE(std::isnan(decode(dtype, narrow(std::bit_cast<float>(0x7f800001)))));
  }
}

TEST_P(EachBuild, SumsInOrder) {
  constexpr int64_t kRows = 3;
  for (const Dtype dtype : kDtypes) {
    for (const int64_t parts : {1, 2, 5}) {
      for (const int64_t cols : {1, 15, 16, 83}) {
        const Matrix in(dtype, parts * kRows, cols), bias(Dtype::kFloat32, 1, cols);
        Matrix out(Dtype::kFloat32, kRows, cols);
        const double beside = out.at(0, cols);
        GetParam().sum({in.input(), parts, kRows * in.input().stride, bias.input().data, out.output(), kRows, cols});
        EXPECT_EQ(out.at(0, cols), beside);
        for (int64_t i = 0; i < kRows * cols; ++i) {
          float total = 0;
          for (int64_t part = 0; part < parts; ++part)
            total += static_cast<float>(in.at(part * kRows + i / cols, i % cols));
          ASSERT_EQ(out.at(i / cols, i % cols), total + static_cast<float>(bias.at(0, i % cols)));
        }
      }
    }
  }
}

void multiply_by_dots(const Kernels& build, const Matmul& args) {
  build.dot_matmul(args, scratch_of(dot_scratch_bytes(args.m, args.k)).get());
}

void multiply_by_panels(const Kernels& build, const Matmul& args) {
  build.panel_matmul(args, scratch_of(panel_scratch_bytes(args.k)).get());
}

TEST_P(EachBuild, MultipliesEveryEdgeOfATile) {
  for (const Dtype dtype : kDtypes) {
    for (const int64_t m : {1, 2, 3, 4, 7, 33, 34, 37}) {
      for (const auto& [n, k] : {std::pair{1, 0}, {5, 1}, {6, 32}, {53, 115}, {200, 64}}) {
        const Matrix x(dtype, m, k), weight(dtype, n, k), bias(dtype, 1, n);
        Matrix out(dtype, m, n), last_row(dtype, 1, n);
        multiply_by_dots(GetParam(), {x.input(), weight.input(), bias.input().data, out.output(), m, n, k});
        multiply_by_dots(GetParam(),
                         {x.input().from(m - 1, 0), weight.input(), bias.input().data, last_row.output(), 1, n, k});
        for (int64_t i = 0; i < m * n; ++i) {
          double exact = bias.at(0, i % n);
          for (int64_t j = 0; j < k; ++j) exact += x.at(i / n, j) * weight.at(i % n, j);
          ASSERT_NEAR(out.at(i / n, i % n), exact, std::abs(exact) * half_ulp(dtype) + 1e-6 * k);
          ASSERT_EQ(last_row.at(0, i % n), out.at(m - 1, i % n));
        }
      }
    }
  }
}

TEST_P(EachBuild, MultipliesEveryEdgeOfAPanel) {
  using Shape = std::tuple<int64_t, int64_t, int64_t>;
  for (const Dtype dtype : kDtypes) {
    for (const auto& [m, n, k] : {Shape{1, 1, 0},
                                  {3, 5, 1},
                                  {16, 6, 64},
                                  {25, 53, 115},
                                  {47, 200, 32},
                                  {64, 17, 33},
                                  {kPanelRows - 1, 7, 1100},
                                  {kPanelRows, 13, 96},
                                  {5, 100, 2 * kPanelDepth + 7}}) {
      const Matrix x(dtype, m, k), weight(dtype, n, k), bias(dtype, 1, n);
      Matrix out(dtype, m, n), last_row(dtype, 1, n);
      const double beside = m > 1 ? out.at(0, n) : 0;
      multiply_by_panels(GetParam(), {x.input(), weight.input(), bias.input().data, out.output(), m, n, k});
      multiply_by_panels(GetParam(),
                         {x.input().from(m - 1, 0), weight.input(), bias.input().data, last_row.output(), 1, n, k});
      EXPECT_EQ(m > 1 ? out.at(0, n) : 0, beside);
      for (int64_t i = 0; i < m * n; ++i) {
        double exact = bias.at(0, i % n);
        for (int64_t j = 0; j < k; ++j) exact += x.at(i / n, j) * weight.at(i % n, j);
        ASSERT_NEAR(out.at(i / n, i % n), exact, std::abs(exact) * half_ulp(dtype) + 1e-6 * static_cast<double>(k));
        ASSERT_EQ(last_row.at(0, i % n), out.at(m - 1, i % n));
      }
    }
  }
}

TEST_P(EachBuild, MultipliesInt8Exactly) {
  for (const auto& [m, n, k] : {std::tuple<int64_t, int64_t, int64_t>{1, 1, 0},
                                {3, 7, 33},
                                {37, 53, 115},
                                {70, 101, 64},
                                {2, 2, kMaxInt8Depth}}) {
    std::vector<int8_t> x(m * k, -128);
    std::vector<int8_t> weight(n * k, -128);
    if (k != kMaxInt8Depth) {  // which keeps the extreme values
      for (int64_t i = 0; i < m * k; ++i) x[i] = static_cast<int8_t>(i * 37 % 256 - 128);
      for (int64_t i = 0; i < n * k; ++i) weight[i] = static_cast<int8_t>(i * 91 % 256 - 128);
    }
    std::vector<float> x_scale(m), w_scale(n), out(m * n);
    std::iota(x_scale.begin(), x_scale.end(), 1.0F);
    std::iota(w_scale.begin(), w_scale.end(), 2.0F);
    Matmul args{.x = {x.data(), k, Dtype::kInt8},
                .weight = {weight.data(), k, Dtype::kInt8},
                .out = {out.data(), n},
                .m = m,
                .n = n,
                .k = k,
                .x_scale = x_scale.data(),
                .w_scale = w_scale.data()};
    multiply_by_dots(GetParam(), args);
    std::vector<float> by_panels(m * n);
    args.out.data = by_panels.data();
    multiply_by_panels(GetParam(), args);
    EXPECT_EQ(by_panels, out);
    for (int64_t i = 0; i < m * n; ++i) {
      int64_t exact = 0;
      for (int64_t j = 0; j < k; ++j) exact += int64_t{x[i / n * k + j]} * weight[i % n * k + j];
      ASSERT_EQ(out[i], static_cast<float>(exact) * (x_scale[i / n] * w_scale[i % n]));
    }
  }
}

TEST_P(EachBuild, NormalisesEachRow) {
  for (const Dtype dtype : kDtypes) {
    for (const int64_t cols : {1, 16, 83}) {
      const Matrix in(dtype, 2, cols), weight(dtype, 1, cols);
      Matrix out(dtype, 2, cols);
      GetParam().rms_norm({in.input(), weight.input().data, out.output(), 2, cols, 0.25F, 1});
      double squares = 0;
      for (int64_t col = 0; col < cols; ++col) squares += in.at(1, col) * in.at(1, col);
      for (int64_t col = 0; col < cols; ++col) {
        const double exact =
            in.at(1, col) / std::sqrt(squares / static_cast<double>(cols) + 0.25) * (1 + weight.at(0, col));
        ASSERT_NEAR(out.at(1, col), exact, std::abs(exact) * half_ulp(dtype) + 1e-6);
      }
    }
  }
}

TEST_P(EachBuild, GatesEachRow) {
  for (const Dtype dtype : kDtypes) {
    for (const int64_t cols : {1, 16, 83}) {
      const Matrix in(dtype, 2, 2 * cols);
      Matrix out(dtype, 2, cols);
      GetParam().gate({in.input(), out.output(), 2, cols});
      for (int64_t col = 0; col < cols; ++col) {
        const double exact = in.at(1, col) / (1 + std::exp(-in.at(1, col))) * in.at(1, cols + col);
        ASSERT_NEAR(out.at(1, col), exact, std::abs(exact) * (half_ulp(dtype) + 1e-6));
      }
    }
  }
}

TEST_P(EachBuild, GatesByGelu) {
  for (const float gate : {-1e30F, -30.F, -2.5F, -1e-3F, 0.F, 0.7F, 12.F, 1e30F}) {
    const float in[] = {gate, 3};
    float out = 0;
    GetParam().gate({{in, 2}, {&out, 1}, 1, 1, Activation::kGeluTanh});
    const double x = gate, exact = 1.5 * x * (1 + std::tanh(std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)));
    ASSERT_NEAR(out, exact, 2e-6 * std::abs(exact) + 1e-30) << gate;
  }
}

TEST_P(EachBuild, GatesValuesOfAnySize) {
  for (const float gate : {-1e30F, -200.F, -80.F, -17.3F, -1e-9F, 0.F, 9.1F, 90.F, 1e30F, NAN}) {
    const float in[] = {gate, 3};
    float out = 0;
    GetParam().gate({{in, 2}, {&out, 1}, 1, 1});
    const double exact = 3 * (gate / (1 + std::exp(-double{gate})));
    ASSERT_TRUE(std::isnan(gate) ? std::isnan(out) : std::abs(out - exact) <= 1e-6 * std::abs(exact) + 1e-30) << gate;
  }
}

TEST_P(EachBuild, ReadsItsOwnPartInPlace) {
  for (const int64_t parts : {2, 3}) {
    for (int64_t own_part = 0; own_part < parts; ++own_part) {
      const Matrix in(Dtype::kFloat32, parts * 2, 83), before(Dtype::kFloat32, 2, 83);
      Matrix own = before;
      GetParam().sum({in.input(), parts, 2 * in.input().stride, nullptr, own.output(), 2, 83, own_part, own.input()});
      for (int64_t col = 0; col < 83; ++col) {
        float total = 0;
        for (int64_t part = 0; part < parts; ++part) {
          total += static_cast<float>(part == own_part ? before.at(1, col) : in.at(2 * part + 1, col));
        }
        ASSERT_EQ(own.at(1, col), total);
      }
    }
  }
}

TEST_P(EachBuild, SumsAddsAndNormsInOnePass) {
  for (const Dtype dtype : kDtypes) {
    for (const Dtype partial : {dtype, Dtype::kFloat32}) {
      for (const int64_t cols : {1, 16, 83}) {
        const Matrix in(partial, 6, cols), bias(dtype, 1, cols), residual(dtype, 2, cols), weight(dtype, 1, cols);
        Matrix out(dtype, 2, cols), added(dtype, 2, cols);
        const std::pair beside(out.at(0, cols), added.at(0, cols));
        GetParam().sum_and_norm({in.input(), 3, 2 * in.input().stride, bias.input().data, out.output(), 2, cols},
                                {residual.input(), weight.input().data, added.output(), 0.25F});
        EXPECT_EQ(std::pair(out.at(0, cols), added.at(0, cols)), beside);
        double squares = 0;
        for (int64_t col = 0; col < cols; ++col) {
          const double sum = in.at(1, col) + in.at(3, col) + in.at(5, col) + bias.at(0, col);
          const double exact = sum + residual.at(1, col);
          ASSERT_NEAR(added.at(1, col), exact, (std::abs(sum) + std::abs(added.at(1, col))) * half_ulp(dtype) + 1e-6);
          squares += added.at(1, col) * added.at(1, col);
        }
        for (int64_t col = 0; col < cols; ++col) {
          const double exact =
              added.at(1, col) / std::sqrt(squares / static_cast<double>(cols) + 0.25) * weight.at(0, col);
          ASSERT_NEAR(out.at(1, col), exact, std::abs(exact) * half_ulp(dtype) + 1e-6);
        }
      }
    }
  }
}

TEST_P(EachBuild, QuantizesEachRow) {
  for (const Dtype dtype : kDtypes) {
    for (const int64_t cols : {1, 16, 83}) {
      const Matrix in(dtype, 2, cols);
      std::vector<int8_t> out(2 * cols);
      float scale[2];
      GetParam().quantize({in.input(), out.data(), scale, 2, cols});
      float largest = 0;
      for (int64_t col = 0; col < cols; ++col) largest = std::max(largest, std::abs(static_cast<float>(in.at(1, col))));
      EXPECT_EQ(scale[1], largest / 127);
      for (int64_t col = 0; col < cols; ++col) {
        ASSERT_EQ(out[cols + col], std::nearbyint(static_cast<float>(in.at(1, col)) / scale[1]));
      }
    }
  }
}

TEST_P(EachBuild, QuantizesZerosSafelyAndKeepsANan) {
  const float in[] = {0, -0.0F, 1, NAN};
  int8_t out[4] = {1, 1};
  float scale[2];
  GetParam().quantize({{in, 2}, out, scale, 2, 2});
  EXPECT_EQ(std::make_tuple(scale[0], out[0], out[1]), std::make_tuple(0, 0, 0));
  EXPECT_TRUE(std::isnan(scale[1]));
}

}  // namespace
}  // namespace flashcomm::kernels
