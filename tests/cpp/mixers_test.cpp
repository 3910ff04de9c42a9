// The kernels that mix tokens, in every build that this CPU can run, against their definitions in double precision.
#include <algorithm>

#include "each_build.h"

namespace flashcomm::kernels {
namespace {

double sigmoid(double x) {
  return 1 / (1 + std::exp(-x));
}

TEST_P(EachBuild, NormsAndRotatesPartOfEachHead) {
  for (const Dtype dtype : kDtypes) {
    for (const auto& [width, rotated] : {std::pair<int64_t, int64_t>{2, 2}, {64, 64}, {83, 38}}) {
      const Matrix in(dtype, 3, width), tables(dtype, 3, width);
      Matrix out(dtype, 3, width);
      const auto table = [&](int64_t row) { return tables.input().from(row, 0).data; };
      GetParam().rotate({in.input(), out.output(), 3, width, rotated, table(0), table(1), table(2), 0.25F, 1});
      double squares = 0;
      for (int64_t col = 0; col < width; ++col) squares += in.at(2, col) * in.at(2, col) / static_cast<double>(width);
      const auto normed = [&](int64_t col) {
        return in.at(2, col) / std::sqrt(squares + 0.25) * (1 + tables.at(2, col));
      };
      for (int64_t col = 0, half = rotated / 2; col < width; ++col) {
        double exact = normed(col);
        if (col < rotated)
          exact =
              exact * tables.at(0, col) + (col < half ? -normed(col + half) : normed(col - half)) * tables.at(1, col);
        ASSERT_NEAR(out.at(2, col), exact, std::abs(exact) * half_ulp(dtype) + 1e-5);
      }
    }
  }
}

struct AttendCase {
  int64_t tokens, heads, width, keys;
  float soft_cap;
};

// Token t sees a window that ends at its own position, but for every third token a gap in it. The first sees nothing.
void check_attend(const Kernels& build, Dtype dtype, const AttendCase& sizes) {
  const auto [tokens, heads, width, count, cap] = sizes;
  const Matrix query(dtype, tokens, heads * width), keys(dtype, count, width), values(dtype, count, width);
  const Matrix gate(dtype, tokens, 2 * heads * width);
  Matrix out(dtype, tokens, heads * width);
  std::vector<int8_t> mask(tokens * count);
  std::vector<KeySpan> spans(tokens);
  for (int64_t token = tokens > 1 ? 1 : 0; token < tokens; ++token) {
    const auto end = static_cast<int32_t>(count - tokens + token + 1), first = std::max(end - 131, 0);
    spans[token] = {first, end, token % 3 == 2};
    for (int64_t key = first; key < end; ++key) mask[token * count + key] = token % 3 != 2 || key % 5 != 1 ? 1 : 0;
  }
  build.attend({query.input(),
                keys.input(),
                values.input(),
                out.output(),
                spans.data(),
                {mask.data(), count, Dtype::kInt8},
                gate.input(),
                tokens,
                heads,
                width,
                0.3F,
                cap},
               scratch_of(attend_scratch_bytes(tokens * heads, width)).get());

  for (int64_t row = 0; row < tokens * heads; ++row) {
    const int64_t token = row / heads, first = row % heads * width;
    std::vector<double> mixed(width);
    double total = 0;
    for (int64_t key = 0; key < count; ++key) {
      if (mask[token * count + key] == 0) continue;
      double score = 0;
      for (int64_t col = 0; col < width; ++col) score += 0.3F * query.at(token, first + col) * keys.at(key, col);
      const double weight = std::exp(cap != 0 ? cap * std::tanh(score / cap) : score);
      total += weight;
      for (int64_t col = 0; col < width; ++col) mixed[col] += weight * values.at(key, col);
    }
    for (int64_t col = 0; col < width; ++col) {
      const double exact = total == 0 ? 0 : mixed[col] / total * sigmoid(gate.at(token, 2 * first + col));
      ASSERT_NEAR(out.at(token, first + col), exact, std::abs(exact) * half_ulp(dtype) + 2e-5) << row;
    }
  }
}

TEST_P(EachBuild, AttendsAtEveryEdgeOfABlock) {
  for (const Dtype dtype : kDtypes) {
    for (const AttendCase& sizes : {AttendCase{1, 1, 1, 1, 0},
                                    {1, 7, 83, 200, 0},
                                    {1, 4, 64, 64, 2},
                                    {3, 1, 6, 70, 0},
                                    {32, 3, 64, 170, 0},
                                    {13, 5, 19, 13, 2}}) {
      check_attend(GetParam(), dtype, sizes);
    }
  }
}

TEST_P(EachBuild, KeepsANanInAKey) {
  for (const int64_t tokens : {1, 40}) {
    const std::vector<float> ones(tokens, 1), keys{1, NAN, 1}, values{1, 2, 3};
    const std::vector<KeySpan> spans(tokens, {0, 3});
    std::vector<float> out(tokens);
    GetParam().attend(
        {{ones.data(), 1}, {keys.data(), 1}, {values.data(), 1}, {out.data(), 1}, spans.data(), {}, {}, tokens, 1, 1},
        scratch_of(attend_scratch_bytes(tokens, 1)).get());
    EXPECT_TRUE(std::isnan(out.back()));
  }
}

// Two value heads, over a chunk and a bit, in two calls. The second token is padding.
void check_delta_rule(const Kernels& build, Dtype dtype, int64_t key_width, int64_t width) {
  const int64_t tokens = kDeltaTokens + 4, taps = 4, channels = 2 * key_width + 2 * width, beta = channels + 2 * width;
  const Matrix in(dtype, tokens, beta + 4), conv(dtype, 1, channels * taps), before(dtype, 1, channels * taps);
  const Matrix a_log(dtype, 1, 2), dt_bias(dtype, 1, 2), norm(dtype, 1, width);
  Matrix conv_state = before, out(dtype, tokens, 2 * width);
  std::vector<float> state(2 * key_width * width, 0.5F);
  std::vector<double> exact_state(state.begin(), state.end());
  bool is_real[tokens];
  for (int64_t token = 0; token < tokens; ++token) is_real[token] = token != 1;
  for (const auto& [first, count] : {std::pair<int64_t, int64_t>{0, tokens - 1}, {tokens - 1, 1}}) {
    const GatedDelta args{in.input().from(first, 0),
                          {0, key_width, 2 * key_width, channels, beta, beta + 2},
                          is_real + first,
                          conv.input().data,
                          conv_state.output().data,
                          a_log.input().data,
                          dt_bias.input().data,
                          norm.input().data,
                          state.data(),
                          out.output().from(first, 0),
                          count,
                          2,
                          key_width,
                          width,
                          taps,
                          0.01F};
    build.gated_delta(args, scratch_of(delta_scratch_bytes(args)).get());
  }

  const auto input = [&](int64_t token, int64_t col) {
    return token < 0 ? before.at(0, col * taps + taps + token) : is_real[token] ? in.at(token, col) : 0;
  };
  for (int64_t token = 0; token < tokens; ++token) {
    std::vector<double> mixed(channels);
    double lengths[2] = {1e-6, 1e-6};
    for (int64_t col = 0; col < channels; ++col) {
      for (int64_t tap = 0; tap < taps; ++tap)
        mixed[col] += conv.at(0, col * taps + tap) * input(token - taps + 1 + tap, col);
      mixed[col] *= sigmoid(mixed[col]);
      if (col < 2 * key_width) lengths[col / key_width] += mixed[col] * mixed[col];
    }
    for (int64_t col = 0; col < 2 * key_width; ++col) mixed[col] /= std::sqrt(lengths[col / key_width]);
    for (int64_t head = 0; head < 2; ++head) {
      const double softplus = std::log1p(std::exp(input(token, beta + 2 + head) + dt_bias.at(0, head)));
      const double decay = std::exp(-std::exp(a_log.at(0, head)) * softplus);
      std::vector<double> result(width);
      double squares = 0;
      for (int64_t col = 0; col < width; ++col) {
        const auto held = [&](int64_t row) -> double& { return exact_state[(head * key_width + row) * width + col]; };
        double miss = mixed[2 * key_width + head * width + col];
        for (int64_t row = 0; row < key_width; ++row) miss -= (held(row) *= decay) * mixed[key_width + row];
        for (int64_t row = 0; row < key_width; ++row) {
          held(row) += mixed[key_width + row] * miss * sigmoid(input(token, beta + head));
          result[col] += held(row) * mixed[row] / std::sqrt(key_width);
        }
        squares += result[col] * result[col] / static_cast<double>(width);
      }
      for (int64_t col = 0; col < width; ++col) {
        const double z = input(token, channels + head * width + col);
        const double exact = result[col] / std::sqrt(squares + 0.01) * norm.at(0, col) * z * sigmoid(z);
        ASSERT_NEAR(out.at(token, head * width + col), exact, std::abs(exact) * half_ulp(dtype) + 2e-5) << token;
      }
    }
  }
  for (size_t i = 0; i < state.size(); ++i) ASSERT_NEAR(state[i], exact_state[i], 1e-5);
  for (int64_t i = 0; i < channels * taps; ++i)
    ASSERT_EQ(conv_state.at(0, i), input(tokens - taps + i % taps, i / taps));
}

TEST_P(EachBuild, FollowsTheGatedDeltaRule) {
  for (const Dtype dtype : kDtypes) {
    check_delta_rule(GetParam(), dtype, 3, 5);
    check_delta_rule(GetParam(), dtype, 32, 83);
  }
}

}  // namespace
}  // namespace flashcomm::kernels
