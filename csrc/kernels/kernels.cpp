#include "kernels/kernels.h"

#include <vector>

#include "kernels/packed.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

namespace flashcomm::kernels {

// Defined by the builds of isa.cpp and packed_isa.cpp.
Kernels baseline();
Kernels avx2();
Kernels avx512();
Kernels avx512bf16();
PackedKernels packed_baseline();
PackedKernels packed_avx2();
PackedKernels packed_avx512vnni();
PackedKernels packed_dotprod();

#if defined(__x86_64__)
namespace {

// Every CPU with these two has F16C as well.
bool runs_avx2() {
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

bool runs_avx512() {
  return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq");
}

}  // namespace
#endif

std::span<const Kernels> available() {
  static const std::vector<Kernels> builds = [] {
    std::vector<Kernels> found;
#if defined(__x86_64__)
    if (runs_avx512()) {
      if (__builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vnni")) found.push_back(avx512bf16());
      found.push_back(avx512());
    }
    if (runs_avx2()) found.push_back(avx2());
#endif
    found.push_back(baseline());
    return found;
  }();
  return builds;
}

std::span<const PackedKernels> available_packed() {
  static const std::vector<PackedKernels> builds = [] {
    std::vector<PackedKernels> found;
#if defined(__x86_64__)
    if (runs_avx512() && __builtin_cpu_supports("avx512vnni")) found.push_back(packed_avx512vnni());
    if (runs_avx2()) found.push_back(packed_avx2());
#elif defined(__aarch64__)
    if ((getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0) found.push_back(packed_dotprod());
#endif
    found.push_back(packed_baseline());
    return found;
  }();
  return builds;
}

bool has_native_matmul(Dtype dtype) {
#if defined(__x86_64__)
  static const bool bf16 = __builtin_cpu_supports("avx512bf16");
  static const bool fp16 = [] {
    constexpr unsigned kAmxFp16 = 1U << 21;  // CPUID leaf 7, sub-leaf 1, EAX
    unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
    return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) != 0 && (eax & kAmxFp16) != 0;
  }();
#elif defined(__aarch64__)
  constexpr unsigned long kHwcap2Bf16 = 1UL << 14;
  static const bool bf16 = (getauxval(AT_HWCAP2) & kHwcap2Bf16) != 0;
  constexpr bool fp16 = false;
#else
  constexpr bool bf16 = false, fp16 = false;
#endif
  return dtype == Dtype::kBFloat16 ? bf16 : dtype == Dtype::kFloat16 && fp16;
}

// Intel's CPUs have AMX or MKL's best kernels, but those lose a quarter to widening a 16-bit weight and packing it.
// ARM's have not been measured.
bool panels_match_aten([[maybe_unused]] Dtype dtype) {
#if defined(__x86_64__)
  static const bool has_avx2 = __builtin_cpu_supports("avx2"), is_amd = __builtin_cpu_is("amd");
  return has_avx2 && (is_amd || (dtype != Dtype::kFloat32 && !has_native_matmul(dtype)));
#else
  return false;
#endif
}

}  // namespace flashcomm::kernels
