// A vector of floats for the instruction set being compiled, with loads and stores of each element type.
// Only isa.cpp and packed_isa.cpp include this. All of it has internal linkage, so that the linker cannot swap one
// build's code for another's.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "kernels/kernels.h"

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace flashcomm::kernels {
namespace {

#if defined(__AVX512F__)
constexpr int64_t kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int64_t kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int64_t kLanes = 4, kRegisters = 32;
#else
constexpr int64_t kLanes = 4, kRegisters = 16;
#endif

using Vec = float __attribute__((vector_size(kLanes * 4)));
using Bits32 = uint32_t __attribute__((vector_size(kLanes * 4)));
using Bits16 = uint16_t __attribute__((vector_size(kLanes * 2)));
using Ints = int32_t __attribute__((vector_size(kLanes * 4)));
using Shorts = int16_t __attribute__((vector_size(kLanes * 4)));  // two for each lane
using Four = float __attribute__((vector_size(16)));

struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

template <typename T>
inline T read(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <typename T>
inline void write(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

inline Bits32 load_extended(const void* from) {
#if defined(__AVX512F__)
  return Bits32(_mm512_maskz_cvtepu16_epi32(0xffff, read<__m256i>(from)));
#elif defined(__AVX2__)
  return Bits32(_mm256_cvtepu16_epi32(read<__m128i>(from)));
#else
  return __builtin_convertvector(read<Bits16>(from), Bits32);
#endif
}

inline Vec load(const float* from) {
  return read<Vec>(from);
}

inline void store(float* to, Vec value) {
  write(to, value);
}

inline Vec load(const BFloat16* from) {
  return Vec(load_extended(from) << 16);
}

inline void store(BFloat16* to, Vec value) {
  const auto bits = Bits32(value);
  const Bits32 nearest_even = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  write(to, __builtin_convertvector((bits & 0x7fffffff) > 0x7f800000 ? 0x7fc0 : nearest_even, Bits16));
}

inline Vec load(const Float16* from) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, read<__m256i>(from));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(read<__m128i>(from));
#elif defined(__aarch64__)
  return vcvt_f32_f16(read<float16x4_t>(from));
#else
  const Bits32 half = load_extended(from);
  const Bits32 shifted = (half & 0x7fff) << 13;
  const auto rebiased = Bits32(Vec(shifted) * 0x1p112F);  // normalises subnormals too
  return Vec(((half & 0x8000) << 16) | (shifted >= 0x0f800000 ? shifted | 0x7f800000 : rebiased));
#endif
}

inline void store(Float16* to, Vec value) {
#if defined(__AVX512F__)
  write(to, _mm512_maskz_cvtps_ph(0xffff, value, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
  write(to, _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__aarch64__)
  write(to, vcvt_f16_f32(value));
#else
  const Bits32 magnitude = Bits32(value) & 0x7fffffff;
  const Bits32 normal = (magnitude - (112U << 23) + 0xfff + ((magnitude >> 13) & 1)) >> 13;
  const Bits32 subnormal = Bits32(Vec(magnitude) + 0.5F) - 0x3f000000;  // the addition rounds to units of 2^-24
  Bits32 half = magnitude < 0x38800000 ? subnormal : normal;
  half = magnitude >= 0x47800000 ? 0x7c00 : half;
  half = magnitude > 0x7f800000 ? 0x7e00 : half;
  write(to, __builtin_convertvector(half | ((Bits32(value) >> 16) & 0x8000), Bits16));
#endif
}

// `value` is a whole number that fits.
inline void store(int8_t* to, Vec value) {
  using Bytes = int8_t __attribute__((vector_size(kLanes)));
  write(to, __builtin_convertvector(__builtin_convertvector(value, Ints), Bytes));
}

inline Shorts load(const int8_t* from) {
#if defined(__AVX512F__)
  return Shorts(_mm512_maskz_cvtepi8_epi16(~0U, read<__m256i>(from)));
#elif defined(__AVX2__)
  return Shorts(_mm256_cvtepi8_epi16(read<__m128i>(from)));
#else
  using Bytes = int8_t __attribute__((vector_size(kLanes * 2)));
  return __builtin_convertvector(read<Bytes>(from), Shorts);
#endif
}

#if defined(__AVX512BF16__) && defined(__AVX512VNNI__)
constexpr bool kMultipliesNarrow = true;

// Elements that are multiplied as they lie in memory. One side of an int8 product must be unsigned, so the weight is
// loaded with 128 added.
struct NarrowBFloat16 {
  uint16_t bits;
};
struct NarrowInt8 {
  int8_t value;
};
struct RaisedInt8 {
  int8_t value;
};

using Pairs = uint16_t __attribute__((vector_size(kLanes * 4)));
using Quads = uint8_t __attribute__((vector_size(kLanes * 4)));

inline Pairs load(const NarrowBFloat16* from) {
  return read<Pairs>(from);
}

inline Quads load(const NarrowInt8* from) {
  return read<Quads>(from);
}

inline Quads load(const RaisedInt8* from) {
  return read<Quads>(from) ^ 0x80;
}

#else
constexpr bool kMultipliesNarrow = false;
using NarrowBFloat16 = BFloat16;
using NarrowInt8 = int8_t;
using RaisedInt8 = int8_t;
#endif

// What one load gives, and the elements that it takes.
template <typename T>
using Loaded = decltype(load(static_cast<const T*>(nullptr)));
template <typename T>
constexpr int64_t kStep = sizeof(Loaded<T>) / sizeof(Loaded<T>{}[0]);

// The first `count` elements, for the end of a row; the others are zero.
template <typename T>
inline auto load(const T* from, int64_t count) {
  if (count == kStep<T>) return load(from);
  T padded[kStep<T>] = {};
  std::memcpy(padded, from, count * sizeof(T));
  return load(padded);
}

template <typename T>
inline void store(T* to, Vec value, int64_t count) {
  if (count == kLanes) return store(to, value);
  T padded[kLanes];
  store(padded, value);
  std::memcpy(to, padded, count * sizeof(T));
}

constexpr int64_t smaller(int64_t a, int64_t b) {
  return a < b ? a : b;
}

constexpr int64_t larger(int64_t a, int64_t b) {
  return a > b ? a : b;
}

constexpr int64_t round_up(int64_t size, int64_t unit) {
  return (size + unit - 1) / unit * unit;
}

template <typename T>
inline const T* row_of(const Input& matrix, int64_t row) {
  return static_cast<const T*>(matrix.data) + row * matrix.stride;
}

template <typename T>
inline T* row_of(const Output& matrix, int64_t row) {
  return static_cast<T*>(matrix.data) + row * matrix.stride;
}

// Calls `body` with a value of the floating type that `dtype` names.
template <typename Body>
void with_type(Dtype dtype, const Body& body) {
  switch (dtype) {
    case Dtype::kFloat32:
      return body(float{});
    case Dtype::kBFloat16:
      return body(BFloat16{});
    case Dtype::kFloat16:
      return body(Float16{});
    default:
      __builtin_trap();
  }
}

// Calls `step(col, count)` for each vector of a row. Only the last may be short.
template <typename Step>
inline void along_row(int64_t cols, const Step& step) {
  int64_t col = 0;
  for (; col + kLanes <= cols; col += kLanes) step(col, kLanes);
  if (col < cols) step(col, cols - col);
}

template <typename From, typename To>
inline void convert_row(const From* from, int64_t cols, To* to) {
  along_row(cols, [&](int64_t col, int64_t count) { store(to + col, load(from + col, count), count); });
}

// A vector whose lanes add up to the sum of a row's squares.
template <typename T>
inline Vec squares_of(const T* row, int64_t cols) {
  Vec squares = {};
  along_row(cols, [&](int64_t col, int64_t count) {
    const Vec value = load(row + col, count);
    squares += value * value;
  });
  return squares;
}

inline Vec broadcast(float value) {
  return value - Vec{};  // unlike adding it, subtracting zero changes no value, and so costs nothing
}

// `value`, which the compiler may not fuse with the addition that follows.
inline Vec unfused(Vec value) {
  asm("" : "+m"(value));
  return value;
}

// The nearest values of type T.
template <typename T>
inline Vec rounded(Vec value) {
  T narrow[kLanes];
  store(narrow, value);
  return load(narrow);
}

// e^x to within a few units in the last place, for x clamped to where the result is a normal number.
inline Vec exponential(Vec x) {
  constexpr float kRounder = 0x1.8p23F;  // adding it leaves the nearest whole number in the low bits
  x = x < 88 ? x : 88;
  x = x > -87 ? x : -87;
  const Vec shifted = x * 0x1.715476p0F + kRounder, twos = shifted - kRounder;
  const Vec rest = x - twos * 0x1.62e4p-1F - twos * 0x1.7f7d1cp-20F;  // ln 2, in two parts
  Vec series = rest * (1.0F / 720) + 1.0F / 120;
  series = ((((series * rest + 1.0F / 24) * rest + 1.0F / 6) * rest + 0.5F) * rest + 1) * rest + 1;
  return series * Vec((Bits32(shifted) + 127) << 23);
}

// x * sigmoid(of). A NaN in either stays one.
inline Vec times_sigmoid(Vec x, Vec of) {
  return of < -88 ? x * 0 : x / (1 + exponential(-of)) + (of > 0 ? 0 : of * 0);
}

inline Vec silu(Vec x) {
  return times_sigmoid(x, x);
}

inline Vec gelu_tanh(Vec x) {
  constexpr float kTwiceRoot = 1.5957691216F;  // 2 * sqrt(2 / pi), since (1 + tanh(u)) / 2 = sigmoid(2 * u)
  return times_sigmoid(x, kTwiceRoot * (x + 0.044715F * x * x * x));
}

// The sum of each of four vectors' lanes.
template <typename Total>
inline Four add_lanes(Total a, Total b, Total c, Total d) {
  using Quarter [[gnu::vector_size(16)]] = std::remove_cvref_t<decltype(a[0])>;
  const auto fold = [](Total value) {
    Quarter quarters[kLanes / 4];
    std::memcpy(quarters, &value, sizeof value);
    for (int64_t width = kLanes / 8; width > 0; width /= 2) {
      for (int64_t i = 0; i < width; ++i) quarters[i] += quarters[i + width];
    }
    return quarters[0];
  };
  const auto pair_up = [](Quarter x, Quarter y) {
    return Quarter{x[0], y[0], x[1], y[1]} + Quarter{x[2], y[2], x[3], y[3]};
  };
  const Quarter ab = pair_up(fold(a), fold(b)), cd = pair_up(fold(c), fold(d));
  const Quarter sums = Quarter{ab[0], ab[1], cd[0], cd[1]} + Quarter{ab[2], ab[3], cd[2], cd[3]};
  return Four{static_cast<float>(sums[0]), static_cast<float>(sums[1]), static_cast<float>(sums[2]),
              static_cast<float>(sums[3])};
}

inline float add_lanes(Vec value) {
  return add_lanes(value, Vec{}, Vec{}, Vec{})[0];
}

}  // namespace
}  // namespace flashcomm::kernels
