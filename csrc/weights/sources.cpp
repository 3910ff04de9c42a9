#include "weights/sources.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <stdexcept>

namespace flashcomm::packed {
namespace {

constexpr uint32_t kNibbles = 0x0f0f0f0f;

template <typename T = uint32_t>
T word_at(const uint8_t* bytes, int64_t index = 0) {
  T word;
  std::memcpy(&word, bytes + index * sizeof word, sizeof word);
  return word;
}

// `kScales` float16 values, the fifth bits if there are any, and 16 bytes with the first half in their low nibbles.
template <int64_t kScales, bool kHasFifthBits>
Block read_nibbles(const uint8_t* piece, int64_t /*block*/) {
  Block block;
  for (int64_t i = 0; i < kScales; ++i) block.parameters[i] = word_at<uint16_t>(piece, i);
  piece += 2 * kScales;
  for (int64_t quad = 0; quad < 8; ++quad) {
    block.quads[quad] = word_at(piece + (kHasFifthBits ? 4 : 0), quad % 4) >> (quad / 4 * 4) & kNibbles;
    // The product moves each of four bits to a byte of its own.
    if (kHasFifthBits) block.quads[quad] |= ((word_at(piece) >> (4 * quad) & 15) * 0x00204081 & 0x01010101) << 4;
  }
  return block;
}

// Its first byte is the exponent of a scale, which is halved because the levels are doubled.
Block read_mxfp4(const uint8_t* piece, int64_t /*block*/) {
  Block block = read_nibbles<0, false>(piece + 1, 0);
  block.parameters[0] = piece[0] < 2 ? 0x20U << piece[0] : (piece[0] - 1U) << 7;
  return block;
}

Block read_q8_0(const uint8_t* piece, int64_t /*block*/) {
  Block block{.parameters = {word_at<uint16_t>(piece), 0}};
  for (int64_t quad = 0; quad < 8; ++quad) block.quads[quad] = word_at(piece + 2, quad) ^ 0x80808080;
  return block;
}

// A scale and a minimum, 12 bytes of 6-bit factors for them, the fifth bits if there are any, and the nibbles.
template <bool kHasFifthBits>
Block read_two_level(const uint8_t* piece, int64_t number) {
  Block block{.group = {word_at<uint16_t>(piece, 0), word_at<uint16_t>(piece, 1)}};
  const uint8_t *factors = piece + 4 + number % 4, *nibbles = piece + (kHasFifthBits ? 48 : 16) + number / 2 * 32;
  for (int64_t i = 0; i < 2; ++i) {
    block.parameters[i] = number < 4 ? factors[4 * i] & 63 : (factors[8] >> (4 * i) & 15) | (factors[4 * i] >> 6) << 4;
  }
  for (int64_t quad = 0; quad < 8; ++quad) {
    block.quads[quad] = word_at(nibbles, quad) >> (number % 2 * 4) & kNibbles;
    if (kHasFifthBits) block.quads[quad] |= (word_at(piece + 16, quad) >> number & 0x01010101) << 4;
  }
  return block;
}

// 128 bytes of nibbles, 64 of the two higher bits, 16 signed factors, and a scale.
Block read_q6_k(const uint8_t* piece, int64_t number) {
  Block block{.parameters = {piece[192 + 2 * number], piece[193 + 2 * number]},
              .group = {word_at<uint16_t>(piece + 208), 0}};
  const uint8_t *nibbles = piece + number / 4 * 64 + number % 2 * 32, *high = piece + 128 + number / 4 * 32;
  for (int64_t quad = 0; quad < 8; ++quad) {
    block.quads[quad] = (word_at(nibbles, quad) >> (number % 4 / 2 * 4) & kNibbles) |
                        (word_at(high, quad) >> (number % 4 * 2) & 0x03030303) << 4;
  }
  return block;
}

constexpr GgufType kGgufTypes[] = {
    {"Q4_0", 18, 1, read_nibbles<1, false>},
    {"Q4_1", 20, 1, read_nibbles<2, false>},
    {"Q5_0", 22, 1, read_nibbles<1, true>},
    {"Q5_1", 24, 1, read_nibbles<2, true>},
    {"Q8_0", 34, 1, read_q8_0},
    {"Q4_K", 144, 8, read_two_level<false>},
    {"Q5_K", 176, 8, read_two_level<true>},
    {"Q6_K", 210, 8, read_q6_k},
    {"IQ4_NL", 18, 1, read_nibbles<1, false>},
    {"MXFP4", 17, 1, read_mxfp4},
};

using Floats = float __attribute__((vector_size(16)));
constexpr int64_t kVectors = kernels::kBlockWidth / 4;

// A scale that bfloat16 holds, and a zero point.
struct Grid {
  float scale = 0, zero = 0, top = 0;

  Floats codes(Floats values) const {
    constexpr float kRounder = 0x1.8p23F;  // adding it rounds to the nearest even whole number
    Floats steps = values * (1 / scale) + zero;
    steps = steps > 0 ? steps : 0;
    return ((steps < top ? steps : top) + kRounder) - kRounder;
  }
};

float in_bfloat16(float value) {
  return std::bit_cast<float>((std::bit_cast<uint32_t>(value) + 0x8000) & 0xffff0000);
}

float total_of(Floats lanes) {
  return lanes[0] + lanes[1] + lanes[2] + lanes[3];
}

}  // namespace

const GgufType& gguf_type(int32_t encoding) {
  const auto* found = std::ranges::find(kGgufTypes, kernels::kEncodings.at(encoding).name, &GgufType::name);
  if (found == std::end(kGgufTypes)) throw std::invalid_argument("GGUF does not have this encoding");
  return *found;
}

Block quantize_block(const float* values, int bits) {
  Floats x[kVectors], lows = {}, highs = {}, poison = {};
  std::memcpy(x, values, sizeof x);
  for (const Floats& each : x) {
    lows = each < lows ? each : lows;
    highs = each > highs ? each : highs;
    poison += each * 0;
  }
  if (std::isnan(total_of(poison))) return {.parameters = {0x7fc0, 0}};
  const float low = std::min({lows[0], lows[1], lows[2], lows[3]}), top = static_cast<float>((1 << bits) - 1);
  const float high = std::max({highs[0], highs[1], highs[2], highs[3]});

  // A grid that is a little too short for the extremes is finer for the rest. Each is then refitted by least squares.
  Grid best{.scale = 1, .top = top};
  float least = INFINITY;
  for (const float spare : {-0.5F, 0.0F, 0.5F, 1.0F}) {
    Grid grid{.scale = std::max(high / (top + spare) - low / (top + spare), 0x1p-100F), .top = top};
    grid.zero = std::floor(std::clamp(top / 2 - (high / 2 + low / 2) / grid.scale, 0.0F, top) + 0.5F);
    Floats along = {}, squares = {};
    for (const Floats& each : x) {
      const Floats steps = grid.codes(each) - grid.zero;
      along += steps * each;
      squares += steps * steps;
    }
    if (total_of(squares) == 0) continue;
    grid.scale = in_bfloat16(total_of(along) / total_of(squares));
    // The squared error, less the values' own squares.
    if (const float error = grid.scale * (grid.scale * total_of(squares) - 2 * total_of(along)); error < least) {
      least = error;
      best = grid;
    }
  }

  Block block{.parameters = {std::bit_cast<uint32_t>(best.scale) >> 16, static_cast<uint32_t>(best.zero)}};
  for (int64_t quad = 0; quad < kVectors; ++quad) {
    using Whole = int32_t __attribute__((vector_size(16)));
    const Whole codes = __builtin_convertvector(best.codes(x[quad]), Whole);
    for (int place = 0; place < 4; ++place) block.quads[quad] |= static_cast<uint32_t>(codes[place]) << (8 * place);
  }
  return block;
}

}  // namespace flashcomm::packed
