// The kernels of the int8 wire, whose format kernels.h describes. Only isa.cpp includes this; see vec.h.
#pragma once

#include <utility>

#include "kernels/kernels.h"
#include "kernels/vec.h"

namespace flashcomm::kernels {
namespace {

constexpr int64_t kBlockVectors = kWireBlock / kLanes, kGroupVectors = kWireGroup / kLanes;
constexpr int32_t kInfinityBits = 0x7f800000;
constexpr float kInfinityCode = 127, kNanCode = -128;
constexpr uint16_t kUnrotated = 0x8000;  // the sign of a scale

using Block = Vec[kBlockVectors];

// Each lane's partner at a distance of `kSpan`. Compilers make one shuffle of it.
template <int kSpan, typename Vector>
inline Vector partners(Vector value) {
  return [&]<size_t... kLane>(std::index_sequence<kLane...>) __attribute__((always_inline)) {
    return Vector{value[kLane ^ kSpan]...};
  }(std::make_index_sequence<kLanes>());
}

template <int kSpan = 1>
inline Vec transform_lanes(Vec value) {
  if constexpr (kSpan == kLanes) {
    return value;
  } else {
    const Vec signs = []<size_t... kLane>(std::index_sequence<kLane...>) {
      return Vec{((kLane & kSpan) != 0 ? -1.0F : 1.0F)...};
    }(std::make_index_sequence<kLanes>());
    return transform_lanes<2 * kSpan>(partners<kSpan>(value) + signs * value);
  }
}

// Multiplies by the Hadamard matrix of ones and minus ones. Every build adds in the same order.
inline void transform(Block& block) {
  for (Vec& vector : block) vector = transform_lanes(vector);
  for (int64_t span = 1; span < kBlockVectors; span *= 2) {
    for (int64_t low = 0; low < kBlockVectors; ++low) {
      if ((low & span) != 0) continue;
      const Vec difference = block[low] - block[low + span];
      block[low] += block[low + span];
      block[low + span] = difference;
    }
  }
}

template <int kSpan = 1>
inline int32_t largest_lane(Ints value) {
  if constexpr (kSpan == kLanes) {
    return value[0];
  } else {
    const Ints other = partners<kSpan>(value);
    return largest_lane<2 * kSpan>(other > value ? other : value);
  }
}

inline Ints magnitude_bits(Vec value) {
  return Ints(value) & 0x7fffffff;
}

// Compared as integers, infinity is above every number and NaN above that.
inline int32_t largest_magnitude_bits(const Vec* vectors, int64_t count) {
  Ints largest = {};
  for (int64_t i = 0; i < count; ++i)
    largest = magnitude_bits(vectors[i]) > largest ? magnitude_bits(vectors[i]) : largest;
  return largest_lane(largest);
}

inline float scale_of(uint16_t bits) {
  const uint32_t wide = static_cast<uint32_t>(bits & ~kUnrotated) << 16;
  return read<float>(&wide);
}

// Replaces a group by whole numbers of at most `steps`, and returns the bits of their scale, which is rounded up.
inline uint16_t quantize_group(Vec* group, float steps) {
  constexpr float kRounder = 0x1.8p23F;  // adding it rounds to the nearest even whole number
  const int32_t largest = largest_magnitude_bits(group, kGroupVectors);
  const float exact = read<float>(&largest) / steps;
  const auto bits = static_cast<uint16_t>((read<uint32_t>(&exact) + 0xffff) >> 16);
  const float divisor = bits != 0 ? scale_of(bits) : 1;
  for (int64_t i = 0; i < kGroupVectors; ++i) {
    Vec value = group[i] / divisor;
    value = value < steps ? value : steps;
    group[i] = ((value > -steps ? value : -steps) + kRounder) - kRounder;
  }
  return bits;
}

inline void write_block(const Block& codes, const uint16_t (&scales)[2], int8_t* to) {
  for (int64_t i = 0; i < kBlockVectors; ++i) store(to + i * kLanes, codes[i]);
  std::memcpy(to + kWireBlock, scales, sizeof scales);
}

__attribute__((noinline)) void encode_unrotated(const Block& block, int8_t* to) {
  Block codes;
  for (int64_t i = 0; i < kBlockVectors; ++i) codes[i] = magnitude_bits(block[i]) < kInfinityBits ? block[i] : 0;
  uint16_t scales[2];
  for (int64_t half = 0; half < 2; ++half) {
    scales[half] = quantize_group(codes + half * kGroupVectors, kInfinityCode - 1) | kUnrotated;
  }
  for (int64_t i = 0; i < kBlockVectors; ++i) {
    const Vec infinity = block[i] > 0 ? Vec{} + kInfinityCode : Vec{} - kInfinityCode;
    codes[i] = magnitude_bits(block[i]) == kInfinityBits ? infinity : codes[i];
    codes[i] = magnitude_bits(block[i]) > kInfinityBits ? kNanCode : codes[i];
  }
  write_block(codes, scales, to);
}

inline void encode_block(Block& block, int8_t* to) {
  if (largest_magnitude_bits(block, kBlockVectors) >= kInfinityBits) return encode_unrotated(block, to);
  for (Vec& vector : block) vector *= 1.0F / kWireBlock;  // first, so that no sum overflows
  transform(block);
  write_block(block, {quantize_group(block, 127), quantize_group(block + kGroupVectors, 127)}, to);
}

inline Vec load_codes(const int8_t* from) {
  using Bytes = int8_t __attribute__((vector_size(kLanes)));
#if defined(__AVX512F__)
  return __builtin_convertvector(Ints(_mm512_maskz_cvtepi8_epi32(0xffff, __m128i(read<Bytes>(from)))), Vec);
#elif defined(__AVX2__)
  return __builtin_convertvector(Ints(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(int64_t(read<Bytes>(from))))), Vec);
#else
  return __builtin_convertvector(__builtin_convertvector(read<Bytes>(from), Ints), Vec);
#endif
}

// A code times a scale is exact in fp32, so a build that fuses it with the addition gets the same bits.
inline void add_block(const int8_t* from, bool unrotated, Block& total) {
  for (int64_t i = 0; i < kBlockVectors; ++i) {
    Vec codes = load_codes(from + i * kLanes);
    if (unrotated) {
      codes = codes == kNanCode ? __builtin_nanf("") : codes;
      codes = (codes == kInfinityCode) | (codes == -kInfinityCode) ? codes * __builtin_inff() : codes;
    }
    const Vec values = codes * scale_of(read<uint16_t>(from + kWireBlock + i / kGroupVectors * 2));
    total[i] += unrotated ? (magnitude_bits(codes) < kInfinityBits ? values : codes) : values;
  }
}

inline bool is_unrotated(const int8_t* block) {
  return (read<uint16_t>(block + kWireBlock) & kUnrotated) != 0;
}

// The rotation is linear, so the parts are summed first and turned back once.
inline void decode_block(const WireSum& args, const int8_t* first, Block& total) {
  bool any_unrotated = false;
  for (int64_t part = 0; part < args.parts; ++part) {
    const int8_t* from = first + part * args.part_bytes;
    is_unrotated(from) ? void(any_unrotated = true) : add_block(from, false, total);
  }
  transform(total);
  for (int64_t part = 0; any_unrotated && part < args.parts; ++part) {
    const int8_t* from = first + part * args.part_bytes;
    if (is_unrotated(from)) add_block(from, true, total);
  }
}

// Calls `step(vector, col, count)` for each vector of the block at `first` that lies within a row of `cols`.
template <typename Step>
inline void along_block(int64_t first, int64_t cols, const Step& step) {
  if (first + kWireBlock <= cols) {
    for (int64_t i = 0; i < kBlockVectors; ++i) step(i, first + i * kLanes, kLanes);
    return;
  }
  for (int64_t i = 0, col = first; col < cols; ++i, col += kLanes)
    step(i, col, cols - col < kLanes ? cols - col : kLanes);
}

template <typename In>
void encode_rows(const WireEncode& args) {
  int8_t* to = args.out;
  for (int64_t row = 0; row < args.rows; ++row) {
    const In* in = static_cast<const In*>(args.in.data) + row * args.in.stride;
    for (int64_t first = 0; first < args.cols; first += kWireBlock, to += kWireBlockBytes) {
      Block block = {};
      along_block(first, args.cols, [&](int64_t i, int64_t col, int64_t count) __attribute__((always_inline)) {
        block[i] = load(in + col, count);
      });
      encode_block(block, to);
    }
  }
}

template <typename Out>
void sum_encoded_rows(const WireSum& args) {
  const int8_t* from = args.first_part;
  const auto* bias = static_cast<const Out*>(args.bias);
  for (int64_t row = 0; row < args.rows; ++row) {
    Out* out = static_cast<Out*>(args.out.data) + row * args.out.stride;
    for (int64_t first = 0; first < args.cols; first += kWireBlock, from += kWireBlockBytes) {
      Block total = {};
      decode_block(args, from, total);
      along_block(first, args.cols, [&](int64_t i, int64_t col, int64_t count) __attribute__((always_inline)) {
        store(out + col, bias != nullptr ? total[i] + load(bias + col, count) : total[i], count);
      });
    }
  }
}

}  // namespace
}  // namespace flashcomm::kernels
