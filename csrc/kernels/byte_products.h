// Sums of products of bytes, four to a lane, for the packed matmul. Only packed_isa.cpp includes this; see vec.h.
#pragma once

#include "kernels/vec.h"

namespace flashcomm::kernels {
namespace {

// VNNI takes unsigned codes of any size. Elsewhere those of 8 bits must be signed, and so have 128 taken off.
#if defined(__AVX512VNNI__)
constexpr bool kTakesUnsignedBytes = true;
#else
constexpr bool kTakesUnsignedBytes = false;
#endif

using Bytes = uint8_t __attribute__((vector_size(kLanes * 4)));

inline Bits32 in_every_lane(const int8_t* quad) {
  return Bits32(broadcast(read<float>(quad)));  // as a float, it is a plain load on every x86
}

// Left to the compiler, a sum of two products may be contracted one way for one row of x, and another way for more.
inline Vec multiply_add(Vec a, Vec b, Vec sum) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, sum);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, sum);
#elif defined(__aarch64__)
  return vfmaq_f32(sum, a, b);
#else
  return a * b + sum;
#endif
}

// A byte for each lane.
template <typename Byte>
inline Vec load_bytes(const uint8_t* from) {
#if defined(__AVX512F__)
  const auto bytes = read<__m128i>(from);
  const auto wide = Ints(std::is_signed_v<Byte> ? _mm512_maskz_cvtepi8_epi32(0xffff, bytes)
                                                : _mm512_maskz_cvtepu8_epi32(0xffff, bytes));
#elif defined(__AVX2__)
  const __m128i bytes = _mm_cvtsi64_si128(read<int64_t>(from));
  const auto wide = Ints(std::is_signed_v<Byte> ? _mm256_cvtepi8_epi32(bytes) : _mm256_cvtepu8_epi32(bytes));
#else
  const auto at = [&](int lane) { return int32_t{read<Byte>(from + lane)}; };
  const Ints wide = {at(0), at(1), at(2), at(3)};
#endif
  return __builtin_convertvector(wide, Vec);
}

// Each byte of `nibbles` picks one of 16 levels.
inline Bits32 look_up(const uint8_t* levels, Bits32 nibbles) {
#if defined(__AVX512F__)
  return Bits32(_mm512_shuffle_epi8(_mm512_maskz_broadcast_i32x4(0xffff, read<__m128i>(levels)), __m512i(nibbles)));
#elif defined(__AVX2__)
  return Bits32(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(read<__m128i>(levels)), __m256i(nibbles)));
#elif defined(__aarch64__)
  return Bits32(vqtbl1q_u8(vld1q_u8(levels), uint8x16_t(nibbles)));
#else
  auto bytes = Bytes(nibbles);
  for (int index = 0; index < kLanes * 4; ++index) bytes[index] = levels[bytes[index]];
  return Bits32(bytes);
#endif
}

// For each lane, the sum of its codes in `kQuads` vectors times the same number of quads of x. Codes have `kBits`.
template <int kBits, int kQuads>
__attribute__((always_inline)) inline Ints sum_of_products(const Bits32* codes, const int8_t* x) {
  Ints total = {};
#if defined(__AVX2__) && !defined(__AVX512VNNI__)
  constexpr int kRun = kBits == 8 ? 1 : smaller(kQuads, 128 >> kBits);  // so many quads' sums fit 16 bits
  Shorts pairs = {};
#pragma GCC unroll 8
  for (int64_t quad = 0; quad < kQuads; ++quad) {
    const auto code = __m256i(codes[quad]), value = __m256i(in_every_lane(x + 4 * quad));
    pairs += Shorts(kBits == 8 ? _mm256_maddubs_epi16(_mm256_abs_epi8(code), _mm256_sign_epi8(value, code))
                               : _mm256_maddubs_epi16(code, value));
    if ((quad + 1) % kRun != 0) continue;
    total += Ints(_mm256_madd_epi16(__m256i(pairs), _mm256_set1_epi16(1)));
    pairs = Shorts{};
  }
#else
#pragma GCC unroll 8
  for (int64_t quad = 0; quad < kQuads; ++quad) {
    const Bits32 code = codes[quad], value = in_every_lane(x + 4 * quad);
#if defined(__AVX512VNNI__)
    total = Ints(_mm512_dpbusd_epi32(__m512i(total), __m512i(code), __m512i(value)));
#elif defined(__ARM_FEATURE_DOTPROD)
    total = Ints(vdotq_s32(int32x4_t(total), int8x16_t(code), int8x16_t(value)));
#else
    using Words = uint16_t __attribute__((vector_size(kLanes * 4)));
    const auto low = [](Bits32 bytes) { return Shorts(Words(bytes) << 8) >> 8; };
    const auto pairs = Bits32(low(code) * low(value) + (Shorts(code) >> 8) * (Shorts(value) >> 8));
    total += (Ints(pairs << 16) >> 16) + (Ints(pairs) >> 16);
#endif
  }
#endif
  return total;
}

}  // namespace
}  // namespace flashcomm::kernels
