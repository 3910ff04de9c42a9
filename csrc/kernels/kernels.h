// Single-threaded CPU kernels on raw memory. One source, isa.cpp, is compiled per instruction set.
#pragma once

#include <cstdint>
#include <span>

#include "common/dtype.h"

namespace flashcomm::kernels {

// A row-major matrix whose rows are `stride` elements apart. No alignment is required beyond the element's own.
template <typename Void>
struct Strided {
  Void* data = nullptr;
  int64_t stride = 0;
  Dtype dtype = Dtype::kFloat32;

  // The part that starts at this row and column.
  Strided from(int64_t row, int64_t col) const {
    auto* bytes = const_cast<char*>(static_cast<const char*>(data));
    return {bytes + (row * stride + col) * size_of(dtype), stride, dtype};
  }
};
using Input = Strided<const void>;
using Output = Strided<void>;

// out = parts[0] + parts[1] + ... + bias, added in fp32 in that order and rounded once.
// Each part is `part_stride` elements after the one before. With one part and no bias, this converts.
struct Sum {
  Input first_part;
  int64_t parts = 1;
  int64_t part_stride = 0;
  const void* bias = nullptr;  // [cols] of out's type, or null
  Output out;
  int64_t rows = 0;
  int64_t cols = 0;
  // Part number `own_part`, if there is one, is read from `own` instead. `own` has the parts' type, and may be `out`.
  int64_t own_part = -1;
  Input own = {};
};

// What follows a Sum in the same pass: new_residual = residual + the sum, and the Sum's `out` gets the RMS norm of
// new_residual, times weight. All have out's type, to which the sum and new_residual are each rounded, so the bits are
// those of separate passes. The parts are fp32 or of that type too.
struct AddNorm {
  Input residual = {};
  const void* weight = nullptr;  // [cols]
  Output new_residual = {};
  float epsilon = 0;
  float offset = 0;  // is added to the weight

  // The part that starts at this row.
  AddNorm from(int64_t row) const {
    return {residual.from(row, 0), weight, new_residual.from(row, 0), epsilon, offset};
  }
};

// out[m, n] = x[m, k] * weight[n, k]^T + bias, accumulated in fp32 and rounded once. An int8 weight is accumulated
// exactly, and then multiplied by both scales. Within one kernel, an element's bits do not depend on m or n.
struct Matmul {
  Input x;
  Input weight;
  const void* bias = nullptr;  // [n] of out's type, or null
  Output out;
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  const float* x_scale = nullptr;  // [m], for an int8 weight
  const float* w_scale = nullptr;  // [n]
};

inline int64_t dot_scratch_bytes(int64_t m, int64_t k) {
  return 4 * m * (k + 32);
}

// The most rows, columns and 32-bit words of depth that `panel_matmul` works on at a time.
inline constexpr int64_t kPanelRows = 128, kPanelCols = 96, kPanelDepth = 2048;

inline int64_t panel_scratch_bytes(int64_t k) {
  return 4 * (kPanelRows * (kPanelCols + k + 16) + 8 * kPanelDepth);
}

// For each row, scale = max(abs(row)) / 127 and out = round(row / scale). A zero row gets a scale of 0.
struct Quantize {
  Input in;
  int8_t* out = nullptr;  // contiguous
  float* scale = nullptr;
  int64_t rows = 0;
  int64_t cols = 0;
};

// out = in / sqrt(mean(in^2) + epsilon) * (offset + weight) for each row, in fp32 and rounded once.
struct RmsNorm {
  Input in;
  const void* weight = nullptr;  // [cols] of in's type
  Output out;                    // of in's type
  int64_t rows = 0;
  int64_t cols = 0;
  float epsilon = 0;
  float offset = 0;
};

enum class Activation { kSilu, kGeluTanh };

// out = activation(gate) * up, in fp32 and rounded once. Each row of `in` is `cols` gates and then as many ups.
struct Gate {
  Input in;
  Output out;  // of in's type
  int64_t rows = 0;
  int64_t cols = 0;
  Activation activation = Activation::kSilu;
};

// Some heads of one token, a row each. Each is normed if there is a weight, and then the two halves of its first
// `rotated` values are rotated against each other. All is of in's type, and is rounded once.
struct Rotate {
  Input in;
  Output out;
  int64_t heads = 0;
  int64_t width = 0;
  int64_t rotated = 0;
  const void* cos = nullptr;  // [rotated], as is sin
  const void* sin = nullptr;
  const void* weight = nullptr;  // [width], or null
  float epsilon = 0;
  float offset = 0;
};

// The keys that one query may see. The mask is read only where it `has_gaps`, or adds something.
struct KeySpan {
  int32_t first = 0;
  int32_t end = 0;
  bool has_gaps = false;
};

// softmax(scale * query * keys^T + mask) * values, for the query heads that share one KV head. Keys outside a query's
// span are never read, and a query that sees none gives zeros. All but the mask are of one type.
struct Attend {
  Input query;  // a row for each token, with its heads side by side; so is `out`
  Input keys;   // a row for each position; so are the values
  Input values;
  Output out;
  const KeySpan* spans = nullptr;  // [tokens]
  Input mask = {};                 // a row for each token: int8, where 0 hides a key, or floating, which is added
  Input gate = {};                 // if given, its sigmoid multiplies the result. Its heads are two widths apart
  int64_t tokens = 0;
  int64_t heads = 0;
  int64_t width = 0;
  float scale = 1;
  float soft_cap = 0;  // if not 0, a score becomes soft_cap * tanh(score / soft_cap)
};

// `attend` is fastest with this many queries, counting each head of each token. It takes keys in blocks.
inline constexpr int64_t kAttendRows = 96, kAttendKeys = 64;

inline int64_t attend_scratch_bytes(int64_t queries, int64_t width) {
  return 8 * (queries + 48 + kAttendKeys) * (width + 16 + kAttendKeys);
}

// Qwen3.5's gated delta rule, for some tokens of one sequence, one key head and the value heads that it serves: a
// causal convolution and SiLU on the query, key and values, the recurrence, and an RMS norm that is gated by z.
struct GatedDelta {
  // Where a token's parts begin in its row. For the first three, that is also their channel in the convolution.
  struct Columns {
    int64_t query, key, value, z, beta, decay;
  };

  Input in;
  Columns columns = {};
  const bool* is_real = nullptr;      // [tokens], or null. A row of padding counts as zeros
  const void* conv_weight = nullptr;  // [channels, taps] of in's type, as are the next four
  void* conv_state = nullptr;         // [channels, taps]: the last inputs, oldest first
  const void* a_log = nullptr;        // [heads]
  const void* dt_bias = nullptr;      // [heads]
  const void* norm_weight = nullptr;  // [value_width]
  float* state = nullptr;             // [heads, key_width, value_width]
  Output out;                         // a row for each token, with its heads side by side
  int64_t tokens = 0;
  int64_t heads = 0;
  int64_t key_width = 0;
  int64_t value_width = 0;
  int64_t taps = 0;
  float epsilon = 0;
};

inline constexpr int64_t kDeltaTokens = 32;  // at a time

inline int64_t delta_scratch_bytes(const GatedDelta& args) {
  return 4 * (2 * args.key_width + args.heads * args.value_width + 16) * (3 * args.taps + 2 * kDeltaTokens);
}

// The int8 wire. A row is cut into blocks of 64 values, the last padded with zeros. Each is rotated by a Hadamard
// matrix, which spreads an outlier over the block, and travels as 64 int8 codes and two bfloat16 scales, one for each
// half. A block that holds NaN or infinity is not rotated: its scales are negative, -128 is NaN and ±127 is infinity.
inline constexpr int64_t kWireBlock = 64, kWireGroup = 32, kWireBlockBytes = kWireBlock + 4;

struct WireEncode {
  Input in;
  int8_t* out = nullptr;  // contiguous
  int64_t rows = 0;
  int64_t cols = 0;
};

// out = the sum of the encoded parts + bias, in fp32 and rounded once. Every build gives the same bits.
struct WireSum {
  const int8_t* first_part = nullptr;
  int64_t parts = 1;
  int64_t part_bytes = 0;      // from one part to the next
  const void* bias = nullptr;  // [cols] of out's type, or null
  Output out;
  int64_t rows = 0;
  int64_t cols = 0;
};

// Each `scratch` is aligned to 64, and of the size that the kernel's `_scratch_bytes` gives.
struct Kernels {
  const char* name;
  bool multiplies_bfloat16;  // with no widening
  void (*sum)(const Sum&);
  void (*sum_and_norm)(const Sum&, const AddNorm&);
  // For a few rows, and for up to kPanelRows. x has the weight's type.
  void (*dot_matmul)(const Matmul&, void* scratch);
  void (*panel_matmul)(const Matmul&, void* scratch);
  void (*quantize)(const Quantize&);
  void (*rms_norm)(const RmsNorm&);
  void (*gate)(const Gate&);
  void (*rotate)(const Rotate&);
  void (*attend)(const Attend&, void* scratch);
  void (*gated_delta)(const GatedDelta&, void* scratch);
  void (*wire_encode)(const WireEncode&);
  void (*wire_sum)(const WireSum&);
};

// The builds that this CPU can run, fastest first.
std::span<const Kernels> available();

inline const Kernels& best() {
  return available().front();
}

// Whether the CPU has matmul instructions for a 16-bit type, which ATen uses.
bool has_native_matmul(Dtype dtype);
// Whether `panel_matmul` is known to be as fast as ATen's matmul at any number of rows.
bool panels_match_aten(Dtype dtype);

}  // namespace flashcomm::kernels
