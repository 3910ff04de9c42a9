// A fast checksum, for telling whether ranks hold the same bytes. It is no defence against anyone who means harm.
#pragma once

#include <array>
#include <cstdint>
#include <cstring>

namespace flashcomm {

constexpr uint64_t mix_digest(uint64_t digest, uint64_t word) {
  digest = (digest ^ word) * 0x9e3779b97f4a7c15;
  return digest ^ digest >> 29;
}

inline uint64_t digest_of_bytes(const void* data, size_t size, uint64_t seed) {
  // Independent lanes, so that the multiplications overlap.
  std::array<uint64_t, 8> lanes{1, 2, 3, 4, 5, 6, 7, 8}, words{};
  const auto* bytes = static_cast<const char*>(data);
  const auto take = [&](size_t offset, size_t count) {
    std::memcpy(words.data(), bytes + offset, count);
    for (size_t lane = 0; lane < lanes.size(); ++lane) lanes[lane] = mix_digest(lanes[lane], words[lane]);
  };
  size_t offset = 0;
  for (; offset + sizeof words <= size; offset += sizeof words) take(offset, sizeof words);
  if (offset < size) take(offset, size - offset);
  uint64_t digest = mix_digest(seed, size);
  for (const uint64_t lane : lanes) digest = mix_digest(digest, lane);
  return digest;
}

}  // namespace flashcomm
