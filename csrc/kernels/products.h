// How the matmuls multiply: each 32-bit lane holds one, two or four operands, and adds their products to a total.
// Only isa.cpp includes this; see vec.h.
#pragma once

#include "kernels/vec.h"

namespace flashcomm::kernels {
namespace {

inline Vec add_products(Vec total, Vec x, Vec weight) {
  return total + x * weight;
}

inline Ints add_products(Ints total, Shorts x, Shorts weight) {
#if defined(__AVX512VNNI__)
  return Ints(_mm512_dpwssd_epi32(__m512i(total), __m512i(x), __m512i(weight)));
#elif defined(__AVX512F__)
  return total + Ints(_mm512_madd_epi16(__m512i(x), __m512i(weight)));
#elif defined(__AVX2__)
  return total + Ints(_mm256_madd_epi16(__m256i(x), __m256i(weight)));
#elif defined(__x86_64__)
  return total + Ints(_mm_madd_epi16(__m128i(x), __m128i(weight)));
#else
  const auto each = Ints(x * weight);  // a product of int8 values fits 16 bits
  return total + (Ints(Bits32(each) << 16) >> 16) + (each >> 16);
#endif
}

#if defined(__AVX512BF16__) && defined(__AVX512VNNI__)
// As in torch's own bfloat16 matmul on these CPUs, subnormal numbers count as zero.
inline Vec add_products(Vec total, Pairs x, Pairs weight) {
  return _mm512_dpbf16_ps(total, __m512bh(x), __m512bh(weight));
}

inline Ints add_products(Ints total, Quads x, Quads weight) {
  return Ints(_mm512_dpbusd_epi32(__m512i(total), __m512i(weight), __m512i(x)));
}
#endif

// The totals of products of T.
template <typename T>
using Totals = std::conditional_t<sizeof(T) == 1, Ints, Vec>;

}  // namespace
}  // namespace flashcomm::kernels
