// The bare read: how fast some cores can read a buffer on huge pages. A peer of decode.py, which compiles it.
//
//     bare_read BYTES CPU...
//
// It prints a line when the buffer is filled. For each line "STREAMS AHEAD BYTES PASSES" on its input, it prints the
// seconds of one pass over that many bytes. Each core reads its share as STREAMS interleaved streams, and prefetches
// AHEAD bytes in front of each, unless that is 0.

#include <sched.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <cstdlib>
#include <iostream>
#include <string>
#include <thread>
#include <utility>
#include <vector>

namespace {

#if defined(__AVX512F__)
constexpr size_t kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr size_t kVectorBytes = 32;
#else
constexpr size_t kVectorBytes = 16;
#endif
using Vector = uint64_t __attribute__((vector_size(kVectorBytes), may_alias));
using Clock = std::chrono::steady_clock;

constexpr size_t kLineBytes = 64;
constexpr size_t kLineWords = kLineBytes / sizeof(uint64_t);
constexpr size_t kHugePage = size_t{2} << 20;
constexpr size_t kMostStreams = 16;

[[noreturn]] void fail(const char* why) {
  std::cerr << "bare_read: " << why << '\n';
  std::_Exit(1);
}

// The sum of the words in `lines` cache lines.
template <size_t kStreams, bool kPrefetch>
uint64_t sum(const uint64_t* words, size_t lines, size_t ahead) {
  constexpr size_t kParts = kLineBytes / kVectorBytes;
  // An odd number of lines, so that the streams fall in different sets of the caches.
  const size_t each = lines < kStreams ? 0 : (lines / kStreams - 1) | 1;
  Vector sums[kParts] = {};
  for (size_t line = 0; line < each; ++line) {
#pragma GCC unroll 16
    for (size_t stream = 0; stream < kStreams; ++stream) {
      const uint64_t* at = words + (stream * each + line) * kLineWords;
      if (kPrefetch) __builtin_prefetch(reinterpret_cast<const char*>(at) + ahead);
      for (size_t part = 0; part < kParts; ++part) sums[part] += reinterpret_cast<const Vector*>(at)[part];
    }
  }
  uint64_t total = 0;
  for (const Vector& part : sums) {
    for (size_t lane = 0; lane < kVectorBytes / sizeof(uint64_t); ++lane) total += part[lane];
  }
  for (size_t word = kStreams * each * kLineWords; word < lines * kLineWords; ++word) total += words[word];
  return total;
}

// By the number of streams less one, and then by whether it prefetches.
template <size_t... kIndex>
constexpr auto ways(std::index_sequence<kIndex...>) {
  return std::array{std::array{&sum<kIndex + 1, false>, &sum<kIndex + 1, true>}...};
}

// Runs `work(index)` on each CPU, and returns the seconds from their common start to the end of the last.
template <typename Work>
double on_each(const std::vector<int>& cpus, const Work& work) {
  std::atomic<size_t> arrived{0};
  std::vector<Clock::time_point> starts(cpus.size()), ends(cpus.size());
  std::vector<std::thread> threads;
  for (size_t index = 0; index < cpus.size(); ++index) {
    threads.emplace_back([&, index] {
      cpu_set_t own;
      CPU_ZERO(&own);
      CPU_SET(cpus[index], &own);
      if (sched_setaffinity(0, sizeof(own), &own) != 0) fail("cannot run on one of the given CPUs");
      ++arrived;
      while (arrived < cpus.size()) std::this_thread::yield();
      starts[index] = Clock::now();
      work(index);
      ends[index] = Clock::now();
    });
  }
  for (std::thread& thread : threads) thread.join();
  const auto first = *std::min_element(starts.begin(), starts.end());
  return std::chrono::duration<double>(*std::max_element(ends.begin(), ends.end()) - first).count();
}

// Word i holds i. The calling thread touches it first, which puts it on that thread's NUMA node.
const uint64_t* filled(size_t lines) {
  const size_t bytes = (lines * kLineBytes / kHugePage + 1) * kHugePage;
  auto* words = static_cast<uint64_t*>(std::aligned_alloc(kHugePage, bytes));
  if (words == nullptr) fail("out of memory");
  madvise(words, bytes, MADV_HUGEPAGE);
  for (size_t word = 0; word < lines * kLineWords; ++word) words[word] = word;
  return words;
}

}  // namespace

int main(int argc, char** argv) {
  if (argc < 3) fail("usage: bare_read BYTES CPU...");
  const size_t capacity = std::stoull(argv[1]);
  std::vector<int> cpus;
  for (int arg = 2; arg < argc; ++arg) cpus.push_back(std::stoi(argv[arg]));
  std::vector<const uint64_t*> shares(cpus.size());
  on_each(cpus, [&](size_t index) { shares[index] = filled(capacity / cpus.size() / kLineBytes); });
  std::cout << "\"ready\"" << std::endl;

  constexpr auto kWays = ways(std::make_index_sequence<kMostStreams>());
  for (size_t streams = 0, ahead = 0, bytes = 0, passes = 0; std::cin >> streams >> ahead >> bytes >> passes;) {
    if (streams < 1 || streams > kMostStreams || bytes > capacity || passes < 1) {
      fail("expected 1 to 16 streams, no more bytes than the buffer has, and at least one pass");
    }
    const size_t lines = bytes / cpus.size() / kLineBytes, words = lines * kLineWords;
    const double seconds = on_each(cpus, [&](size_t index) {
      for (size_t pass = 0; pass < passes; ++pass) {
        asm volatile("" ::: "memory");  // no pass may reuse the last one's sum
        if (kWays[streams - 1][ahead != 0](shares[index], lines, ahead) != words / 2 * (words - 1)) {
          fail("a pass did not read every word once");
        }
      }
    });
    std::cout << seconds / static_cast<double>(passes) << std::endl;
  }
}
