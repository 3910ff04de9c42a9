// Weights of a few bits: their encodings, how they lie in memory, and the kernels that multiply them by int8 blocks of
// x.
//
// A weight is scale * code + offset, where a block of 32 in a row share the scale and the offset. Sixteen rows form a
// strip, which lies in memory block by block. Each block of a strip is these planes, with an entry for each row:
//
//   if it opens a group   the group's float16 scale, and for kTwoLevel its float16 minimum
//   the codes             8 bits: a word for each quad of codes. Otherwise a word for every two quads' low nibbles,
//                         and then the higher bits of quad q in each byte's bit q, or in its bits 2q and 2q + 1
//   two parameters        as `Scaling` says
#pragma once

#include <array>

#include "kernels/kernels.h"

namespace flashcomm::kernels {

inline constexpr int64_t kBlockWidth = 32, kStripRows = 16, kPlaneBytes = 4 * kStripRows;

// What a block's two parameters are, and the weight that a code then stands for.
enum class Scaling {
  kPlain,     // a scale, and nothing:            scale * (code - zero)
  kOffset,    // a scale and an offset:           scale * code + offset
  kZero,      // a scale and a byte:              scale * (code - byte)
  kTwoLevel,  // two bytes:                       the group's scale * first * code - its minimum * second
  kHalves,    // a signed byte for each half:     the group's scale * byte * (code - zero)
};

struct Encoding {
  const char* name;
  int bits;
  Scaling scaling;
  int zero = 0;
  Dtype scale = Dtype::kFloat16;
  const uint8_t* levels = nullptr;  // if the stored nibbles only index the codes, which have `level_bits`
  int level_bits = 0;

  constexpr int64_t group_bytes() const {
    return kStripRows * (scaling == Scaling::kTwoLevel ? 4 : scaling == Scaling::kHalves ? 2 : 0);
  }
  constexpr int64_t code_bytes() const { return bits * kPlaneBytes; }
  constexpr int64_t parameter_bytes(int which) const {
    if (group_bytes() > 0) return 1;
    return which == 0 || scaling == Scaling::kOffset ? size_of(scale) : scaling == Scaling::kZero ? 1 : 0;
  }
  constexpr int64_t block_bytes() const {
    return code_bytes() + kStripRows * (parameter_bytes(0) + parameter_bytes(1));
  }
};

inline constexpr uint8_t kNonLinearLevels[] = {1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241};
inline constexpr uint8_t kFloat4Levels[] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};  // doubled

// GGUF's types under their own names, and then integers with a zero point, by their bits and their scales' type.
// Saved weights name a row by its place, so a new one goes at the end.
inline constexpr std::array kEncodings = {
    Encoding{"Q4_0", 4, Scaling::kPlain, 8},
    Encoding{"Q4_1", 4, Scaling::kOffset},
    Encoding{"Q5_0", 5, Scaling::kPlain, 16},
    Encoding{"Q5_1", 5, Scaling::kOffset},
    Encoding{"Q8_0", 8, Scaling::kPlain, 128},
    Encoding{"Q4_K", 4, Scaling::kTwoLevel},
    Encoding{"Q5_K", 5, Scaling::kTwoLevel},
    Encoding{"Q6_K", 6, Scaling::kHalves, 32},
    Encoding{"IQ4_NL", 4, Scaling::kPlain, 128, Dtype::kFloat16, kNonLinearLevels, 8},
    Encoding{"MXFP4", 4, Scaling::kPlain, 12, Dtype::kBFloat16, kFloat4Levels, 5},
    Encoding{"U4_F16", 4, Scaling::kZero},
    Encoding{"U4_BF16", 4, Scaling::kZero, 0, Dtype::kBFloat16},
    Encoding{"U4_F32", 4, Scaling::kZero, 0, Dtype::kFloat32},
    Encoding{"U8_F16", 8, Scaling::kZero},
    Encoding{"U8_BF16", 8, Scaling::kZero, 0, Dtype::kBFloat16},
    Encoding{"U8_F32", 8, Scaling::kZero, 0, Dtype::kFloat32},
    Encoding{"U6_BF16", 6, Scaling::kZero, 0, Dtype::kBFloat16},
};

// 32 values of one row of x, each scale * code.
struct InputBlock {
  int8_t codes[kBlockWidth];
  float scale;
  float sum;  // of the values; and of each half of them
  float halves[2];
};

struct QuantizeBlocks {
  Input in;
  const int32_t* order = nullptr;  // the column that each place of the blocks takes, or -1; null if they are in order
  InputBlock* out = nullptr;       // [blocks, out_stride], with a row of x in each column
  int64_t out_stride = 0;
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t blocks = 0;
};

inline constexpr int64_t kPackedRows = 64;  // the most rows of x in one call

// out[m, n] = x * weight[first : first + n]^T + bias. An element's bits do not depend on m, n or `first`.
struct PackedMatmul {
  const InputBlock* x = nullptr;  // [blocks, m]
  int64_t encoding = 0;
  const uint8_t* strips = nullptr;
  int64_t strip_bytes = 0;
  const uint8_t* opens_group = nullptr;  // [blocks]
  int64_t blocks = 0;
  int64_t first = 0;
  const void* bias = nullptr;  // [n] of out's type, or null
  Output out;
  int64_t m = 0;
  int64_t n = 0;
};

struct PackedKernels {
  const char* name;
  void (*quantize)(const QuantizeBlocks&);
  void (*matmul)(const PackedMatmul&);
};

// The builds that this CPU can run, fastest first.
std::span<const PackedKernels> available_packed();

}  // namespace flashcomm::kernels
