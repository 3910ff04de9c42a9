// The kernels, compiled once per instruction set with FLASHCOMM_ISA as the build's name.
// Call no inline function of another header from here: the linker might keep this build's copy for every caller.
#include "kernels/kernels.h"
#include "kernels/panel_matmul.h"
#include "kernels/products.h"
#include "kernels/vec.h"
#include "kernels/wire.h"

namespace flashcomm::kernels {
namespace {

// One row of a Sum. `kParts` is the number of parts where that is worth a build of its own, and otherwise 0.
template <typename In, typename Out, int kParts>
class RowSum {
 public:
  RowSum(const Sum& args, int64_t row)
      : first_(static_cast<const In*>(args.first_part.data) + row * args.first_part.stride),
        own_(static_cast<const In*>(args.own.data) + row * args.own.stride),
        bias_(static_cast<const Out*>(args.bias)),
        parts_(kParts != 0 ? kParts : args.parts),
        part_stride_(args.part_stride),
        own_part_(args.own_part) {}

  __attribute__((always_inline)) Vec at(int64_t col, int64_t count) const {
    Vec total = load(part(0) + col, count);
    for (int64_t index = 1; index < parts_; ++index) total += load(part(index) + col, count);
    return bias_ != nullptr ? total + load(bias_ + col, count) : total;
  }

 private:
  const In* part(int64_t index) const { return index == own_part_ ? own_ : first_ + index * part_stride_; }

  const In* first_;
  const In* own_;
  const Out* bias_;
  int64_t parts_;
  int64_t part_stride_;
  int64_t own_part_;
};

template <typename In, typename Out, int kParts>
void sum_rows(const Sum& args) {
  for (int64_t row = 0; row < args.rows; ++row) {
    const RowSum<In, Out, kParts> total(args, row);
    Out* out = static_cast<Out*>(args.out.data) + row * args.out.stride;
    along_row(args.cols, [&](int64_t col, int64_t count)
                             __attribute__((always_inline)) { store(out + col, total.at(col, count), count); });
  }
}

void sum(const Sum& args) {
  with_type(args.first_part.dtype, [&]<typename In>(In) {
    with_type(args.out.dtype,
              [&]<typename Out>(Out) { args.parts == 2 ? sum_rows<In, Out, 2>(args) : sum_rows<In, Out, 0>(args); });
  });
}

// The matmul takes dot products of rows of x with rows of the weight as it lies in an nn.Linear, a register tile at a
// time. A block of results is gathered in fp32, and `sum` adds its bias and rounds it.
constexpr int64_t kTileRows = 4;
constexpr int64_t kTileCols = kRegisters == 32 ? 6 : 3;
constexpr int64_t kBlockRows = 32;
constexpr int64_t kBlockCols = 48;
constexpr size_t kPrefetchBytes = 1024;

// Where a tile's rows of the weight are, and where its results go.
template <typename W>
struct WeightRows {
  const W* first;
  int64_t stride;
  int64_t prefetch;     // how many elements ahead of each row to fetch: few-row matmuls are bound by reading the weight
  int64_t result_step;  // between the results of two of them
};

template <int kRows, int kCols, typename X, typename W>
void dot_tile(const X* x, int64_t x_stride, const WeightRows<W>& weight, int64_t depth, float* block) {
  const W* w = weight.first;
  const int64_t w_stride = weight.stride;
  Totals<W> totals[kRows * kCols + 3] = {};  // rounded up for add_lanes
  const auto step = [&](int64_t k, int64_t count) __attribute__((always_inline)) {
    Loaded<W> weights[kCols];
#pragma GCC unroll 8
    for (int col = 0; col < kCols; ++col) weights[col] = load(w + col * w_stride + k, count);
#pragma GCC unroll 8
    for (int row = 0; row < kRows; ++row) {
      const auto values = load(x + row * x_stride + k, count);
#pragma GCC unroll 8
      for (int col = 0; col < kCols; ++col) {
        totals[row * kCols + col] = add_products(totals[row * kCols + col], values, weights[col]);
      }
    }
  };

  constexpr int64_t kLine = 64 / sizeof(W);
  const W* ahead = w + weight.prefetch;
  int64_t k = 0;
  for (; k + kLine <= depth; k += kLine) {
#pragma GCC unroll 8
    for (int col = 0; col < kCols; ++col) __builtin_prefetch(ahead + col * w_stride + k, 0, 2);
#pragma GCC unroll 1
    for (int64_t within = 0; within < kLine; within += kStep<W>) step(k + within, kStep<W>);
  }
  for (; k + kStep<W> <= depth; k += kStep<W>) step(k, kStep<W>);
  if (k < depth) step(k, depth - k);

#pragma GCC unroll 8
  for (int first = 0; first < kRows * kCols; first += 4) {
    const Four sums = add_lanes(totals[first], totals[first + 1], totals[first + 2], totals[first + 3]);
#pragma GCC unroll 4
    for (int i = first; i < first + 4; ++i) {
      if (i < kRows * kCols) block[i / kCols * kBlockCols + i % kCols * weight.result_step] = sums[i - first];
    }
  }
}

// `rows` rows of x against kCols rows of the weight.
template <int kCols, int kRows = kTileRows, typename X, typename W>
void dot_strip(const X* x, int64_t x_stride, int64_t rows, const WeightRows<W>& weight, int64_t depth, float* block) {
  for (; rows >= kRows; rows -= kRows, x += kRows * x_stride, block += kRows * kBlockCols) {
    dot_tile<kRows, kCols>(x, x_stride, weight, depth, block);
  }
  if constexpr (kRows > 1) {
    if (rows > 0) dot_strip<kCols, kRows - 1>(x, x_stride, rows, weight, depth, block);
  }
}

void scale_block(float* __restrict block, int64_t rows, int64_t cols, const float* x_scale, const float* w_scale) {
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t col = 0; col < cols; ++col) block[row * kBlockCols + col] *= x_scale[row] * w_scale[col];
  }
}

// Scales a block of results, adds its bias, and rounds it into its place.
void finish_block(const Matmul& args, float* block, int64_t m, int64_t rows, int64_t n, int64_t cols) {
  if (args.x_scale != nullptr) scale_block(block, rows, cols, args.x_scale + m, args.w_scale + n);
  const int64_t out_size = args.out.dtype == Dtype::kFloat32 ? 4 : 2;
  char* out = static_cast<char*>(args.out.data) + (m * args.out.stride + n) * out_size;
  sum({.first_part = {block, kBlockCols, Dtype::kFloat32},
       .bias = args.bias != nullptr ? static_cast<const char*>(args.bias) + n * out_size : nullptr,
       .out = {out, args.out.stride, args.out.dtype},
       .rows = rows,
       .cols = cols});
}

// The results from column `first` on, a tile of adjacent rows of the weight at a time.
template <typename X, typename W>
void matmul_blocks(const Matmul& args, int64_t first) {
  const int64_t x_stride = args.x.stride, w_stride = args.weight.stride;
  // Each tile fetches the next one's rows, or later ones if they are too short to cover the memory's latency.
  const int64_t prefetch = kTileCols * w_stride * (args.k * sizeof(W) < kPrefetchBytes ? 3 : 1);
  float block[kBlockRows * kBlockCols];
  for (int64_t n = first; n < args.n; n += kBlockCols) {
    for (int64_t m = 0; m < args.m; m += kBlockRows) {
      const int64_t rows = smaller(kBlockRows, args.m - m), cols = smaller(kBlockCols, args.n - n);
      const X* x = static_cast<const X*>(args.x.data) + m * x_stride;
      const auto from = [&](int64_t col) {
        return WeightRows<W>{static_cast<const W*>(args.weight.data) + (n + col) * w_stride, w_stride, prefetch, 1};
      };
      int64_t col = 0;
      for (; col + kTileCols <= cols; col += kTileCols) {
        dot_strip<kTileCols>(x, x_stride, rows, from(col), args.k, block + col);
      }
      for (; col < cols; ++col) dot_strip<1>(x, x_stride, rows, from(col), args.k, block + col);
      finish_block(args, block, m, rows, n, cols);
    }
  }
}

// For at most kTileRows rows of x. A tile takes one row from each of kTileCols stretches of the weight, so that
// memory is read in long streams, which is faster than in short rows side by side. Returns the columns that are done.
template <typename X, typename W>
int64_t matmul_streams(const Matmul& args) {
  constexpr int64_t kBlock = kTileRows * kBlockCols;
  const int64_t length = args.n / kTileCols, w_stride = args.weight.stride;
  float blocks[kTileCols * kBlock];
  for (int64_t n = 0; n < length; n += kBlockCols) {
    const int64_t cols = smaller(kBlockCols, length - n);
    for (int64_t col = 0; col < cols; ++col) {
      const WeightRows<W> weight{static_cast<const W*>(args.weight.data) + (n + col) * w_stride, length * w_stride,
                                 kPrefetchBytes / sizeof(W), kBlock};
      dot_strip<kTileCols>(static_cast<const X*>(args.x.data), args.x.stride, args.m, weight, args.k, blocks + col);
    }
    for (int64_t stream = 0; stream < kTileCols; ++stream) {
      finish_block(args, blocks + stream * kBlock, 0, args.m, stream * length + n, cols);
    }
  }
  return length * kTileCols;
}

template <typename X, typename W>
void matmul_of(const Matmul& args) {
  matmul_blocks<X, W>(args, args.m <= kTileRows ? matmul_streams<X, W>(args) : 0);
}

void matmul(const Matmul& args) {
  if (args.weight.dtype == Dtype::kInt8) return matmul_of<int16_t, int8_t>(args);
  if constexpr (kMultipliesNarrow) {
    if (args.x.dtype == Dtype::kBFloat16) return matmul_of<NarrowBFloat16, NarrowBFloat16>(args);
  }
  with_type(args.weight.dtype, [&]<typename W>(W) { matmul_of<float, W>(args); });
}

void panel_matmul(const Matmul& args, void* scratch) {
  if (args.weight.dtype == Dtype::kInt8) return PanelMatmul<NarrowInt8, RaisedInt8>(args, scratch).run();
  if (args.weight.dtype == Dtype::kBFloat16) return PanelMatmul<NarrowBFloat16, NarrowBFloat16>(args, scratch).run();
  if (args.weight.dtype == Dtype::kFloat16) return PanelMatmul<Float16, Float16>(args, scratch).run();
  PanelMatmul<float, float>(args, scratch).run();
}

template <typename In>
void quantize_row(const In* in, int64_t cols, int8_t* out, float& scale) {
  // Compared as integers, a NaN is the largest magnitude, and so reaches the scale.
  Ints largest = {};
  along_row(cols, [&](int64_t col, int64_t count) {
    const Ints magnitude = Ints(load(in + col, count)) & 0x7fffffff;
    largest = magnitude > largest ? magnitude : largest;
  });
  int32_t bits = 0;
  for (int lane = 0; lane < kLanes; ++lane) bits = largest[lane] > bits ? largest[lane] : bits;
  scale = read<float>(&bits) / 127;

  const float divisor = scale > 0 ? scale : 1;
  along_row(cols, [&](int64_t col, int64_t count) {
    constexpr float kRounder = 0x1.8p23F;  // adding it rounds to the nearest even whole number
    Vec value = load(in + col, count) / divisor;
    value = value < 127 ? value : 127;
    value = value > -127 ? value : -127;
    store(out + col, (value + kRounder) - kRounder, count);
  });
}

void quantize(const Quantize& args) {
  with_type(args.in.dtype, [&]<typename In>(In) {
    for (int64_t row = 0; row < args.rows; ++row) {
      const In* in = static_cast<const In*>(args.in.data) + row * args.in.stride;
      quantize_row(in, args.cols, args.out + row * args.cols, args.scale[row]);
    }
  });
}

// The second half of a norm. The lanes of `squares` add up to the sum of the squares of `in`.
template <typename T>
void normalize_row(const T* in, Vec squares, const T* weight, float epsilon, float offset, int64_t cols, T* out) {
  const float mean = add_lanes(squares, Vec{}, Vec{}, Vec{})[0] / static_cast<float>(cols);
  const float factor = 1 / __builtin_sqrtf(mean + epsilon);
  along_row(cols, [&](int64_t col, int64_t count) __attribute__((always_inline)) {
    store(out + col, load(in + col, count) * factor * (load(weight + col, count) + offset), count);
  });
}

void rms_norm(const RmsNorm& args) {
  with_type(args.in.dtype, [&]<typename T>(T) {
    for (int64_t row = 0; row < args.rows; ++row) {
      const T* in = static_cast<const T*>(args.in.data) + row * args.in.stride;
      Vec squares = {};
      along_row(args.cols, [&](int64_t col, int64_t count) {
        const Vec value = load(in + col, count);
        squares += value * value;
      });
      normalize_row(in, squares, static_cast<const T*>(args.weight), args.epsilon, args.offset, args.cols,
                    static_cast<T*>(args.out.data) + row * args.out.stride);
    }
  });
}

template <typename In, typename T>
void sum_and_norm_rows(const Sum& args, const AddNorm& norm) {
  for (int64_t row = 0; row < args.rows; ++row) {
    const RowSum<In, T, 0> total(args, row);
    const T* residual = static_cast<const T*>(norm.residual.data) + row * norm.residual.stride;
    T* new_residual = static_cast<T*>(norm.new_residual.data) + row * norm.new_residual.stride;
    Vec squares = {};
    along_row(args.cols, [&](int64_t col, int64_t count) __attribute__((always_inline)) {
      store(new_residual + col, rounded<T>(total.at(col, count)) + load(residual + col, count), count);
      const Vec value = load(new_residual + col, count);
      squares += value * value;
    });
    normalize_row(new_residual, squares, static_cast<const T*>(norm.weight), norm.epsilon, 0, args.cols,
                  static_cast<T*>(args.out.data) + row * args.out.stride);
  }
}

void sum_and_norm(const Sum& args, const AddNorm& norm) {
  with_type(args.out.dtype, [&]<typename T>(T) {
    if (args.first_part.dtype == Dtype::kFloat32) return sum_and_norm_rows<float, T>(args, norm);
    sum_and_norm_rows<T, T>(args, norm);
  });
}

void swiglu(const SwiGlu& args) {
  with_type(args.in.dtype, [&]<typename T>(T) {
    for (int64_t row = 0; row < args.rows; ++row) {
      const T* gates = static_cast<const T*>(args.in.data) + row * args.in.stride;
      const T* ups = gates + args.cols;
      T* out = static_cast<T*>(args.out.data) + row * args.out.stride;
      along_row(args.cols, [&](int64_t col, int64_t count) __attribute__((always_inline)) {
        const Vec gate = load(gates + col, count);
        const Vec silu = gate < -88 ? gate * 0 : gate / (1 + exponential(-gate));
        store(out + col, silu * load(ups + col, count), count);
      });
    }
  });
}

void wire_encode(const WireEncode& args) {
  with_type(args.in.dtype, [&]<typename In>(In) { encode_rows<In>(args); });
}

void wire_sum(const WireSum& args) {
  with_type(args.out.dtype, [&]<typename Out>(Out) { sum_encoded_rows<Out>(args); });
}

}  // namespace

#define FLASHCOMM_QUOTE(name) #name
#define FLASHCOMM_NAME(name) FLASHCOMM_QUOTE(name)

Kernels FLASHCOMM_ISA() {
  return {FLASHCOMM_NAME(FLASHCOMM_ISA),
          kMultipliesNarrow,
          sum,
          sum_and_norm,
          matmul,
          panel_matmul,
          quantize,
          rms_norm,
          swiglu,
          wire_encode,
          wire_sum};
}

}  // namespace flashcomm::kernels
