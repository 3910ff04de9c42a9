// A vector of floats for the instruction set being compiled, with loads and stores of each element type.
// Only isa.cpp includes this. All of it has internal linkage, so that the linker cannot swap one build's code for
// another's.
#pragma once

#include <cstdint>
#include <cstring>

#if defined(__AVX2__)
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

// The first `count` lanes, for the end of a row; the other lanes are zero.
template <typename T>
inline Vec load(const T* from, int64_t count) {
  if (count == kLanes) return load(from);
  T padded[kLanes] = {};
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

inline float add_lanes(Vec value) {
  using Four = float __attribute__((vector_size(16)));
  Four quarters[kLanes / 4];
  std::memcpy(quarters, &value, sizeof value);
  for (int64_t width = kLanes / 8; width > 0; width /= 2) {
    for (int64_t i = 0; i < width; ++i) quarters[i] += quarters[i + width];
  }
  return (quarters[0][0] + quarters[0][2]) + (quarters[0][1] + quarters[0][3]);
}

}  // namespace
}  // namespace flashcomm::kernels
