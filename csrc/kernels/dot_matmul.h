// The matmul for a few rows, whose cost is reading the weight. Only isa.cpp includes this; see vec.h.
//
// It takes dot products of rows of x with rows of the weight as it lies in an nn.Linear. The weight is cut into a few
// long stretches, and a register tile takes one row of each: memory delivers several long streams much faster than one,
// or than short rows side by side.
#pragma once

#include "kernels/kernels.h"
#include "kernels/products.h"

namespace flashcomm::kernels {
namespace {

// With 16 registers, a tile of four rows would spill its totals, and take twice as long.
constexpr int64_t kTileRows = kRegisters == 32 ? 4 : 3;
// For one row: the streams, and how far ahead of each it fetches. More would crowd a Zen 3's queue of misses.
constexpr int64_t kStreams = kLanes == 16 ? 12 : 6, kPrefetchBytes = kLanes == 16 ? 512 : 384;
constexpr int64_t kBlockRows = 8 * kTileRows, kBlockCols = 32;  // of the results that are gathered for each stream

template <typename W>
class DotMatmul {
 public:
  DotMatmul(const Matmul& args, void* scratch)
      : args_(args), steps_((args.k + kWidth - 1) / kWidth), x_(static_cast<Loaded<W>*>(scratch)) {}

  void run() {
    pack();
    for (int64_t row = 0; row < args_.m; row += kBlockRows) {
      const int64_t rows = smaller(kBlockRows, args_.m - row);
      const int64_t done = rows == 1          ? streams<kStreams, 1>(row, rows, 0)
                           : kRegisters == 32 ? streams<6, kTileRows>(row, rows, 0)
                           : rows == 2        ? streams<4, 2>(row, rows, 0)
                                              : streams<3, kTileRows>(row, rows, 0);
      streams<1, kTileRows>(row, rows, done);
    }
  }

 private:
  // A step reads a whole vector of the weight, which is two once it is widened.
  static constexpr int64_t kHalves = sizeof(Loaded<W>) / sizeof(W) / kStep<W>, kWidth = kHalves * kStep<W>;
  static constexpr int64_t kBlock = kBlockRows * kBlockCols;

  // Each tile of x passes over the same rows of the weight. All of them take part in fetching the next rows, so that
  // the memory works while they compute. In bytes:
  struct Fetch {
    int64_t ahead;  // where a tile begins to fetch, from the start of its row
    int64_t share;  // how much it fetches
    int64_t pace;   // and how much of that in a step
  };

  Fetch fetch_for(int64_t tiles) const {
    const int64_t row = args_.k * int64_t{sizeof(W)};
    return {kPrefetchBytes + row - row / tiles, row / tiles, kWidth * int64_t{sizeof(W)} / tiles};
  }

  // A word that holds two bfloat16 values gives one by a shift and the other by a mask, which is half the work of
  // widening them in order. x is packed to match.
  static __attribute__((always_inline)) Loaded<W> load_half(const W* from, int half) {
    if constexpr (std::is_same_v<W, BFloat16>) {
      return Vec(half == 0 ? read<Bits32>(from) << 16 : read<Bits32>(from) & 0xffff0000U);
    } else {
      return load(from + half * kStep<W>);
    }
  }

  // The rows of each tile are interleaved, in the order in which it reads them.
  void pack() {
    for (int64_t row = 0; row < args_.m; ++row) {
      const int64_t first = row / kTileRows * kTileRows, rows = smaller(kTileRows, args_.m - first);
      Loaded<W>* to = x_ + first * steps_ * kHalves + (row - first);
      const auto step = [&](const W* from) {
        for (int half = 0; half < kHalves; ++half, to += rows) *to = load_half(from, half);
      };
      const W* x = row_of<W>(args_.x, row);
      int64_t k = 0;
      for (; k + kWidth <= args_.k; k += kWidth) step(x + k);
      if (k == args_.k) continue;
      W padded[kWidth] = {};
      std::memcpy(padded, x + k, (args_.k - k) * sizeof(W));
      step(padded);
    }
  }

  // The columns from `first` on, as far as they divide into kCols streams. Returns the first that is left.
  template <int kCols, int kRows>
  int64_t streams(int64_t row, int64_t rows, int64_t first) const {
    const int64_t length = (args_.n - first) / kCols;
    const Fetch fetch = fetch_for((rows + kRows - 1) / kRows);
    float blocks[kCols * kBlock];
    for (int64_t n = 0; n < length; n += kBlockCols) {
      const int64_t cols = smaller(kBlockCols, length - n);
      for (int64_t col = 0; col < cols; ++col) {
        const W* w = row_of<W>(args_.weight, first + n + col);
        strip<kCols, kRows>(x_ + row * steps_ * kHalves, rows, w, length * args_.weight.stride, fetch, blocks + col);
      }
      with_type(args_.out.dtype, [&]<typename Out>(Out) {
        for (int64_t stream = 0; stream < kCols; ++stream) {
          finish<Out>(blocks + stream * kBlock, row, rows, first + stream * length + n, cols);
        }
      });
    }
    return first + length * kCols;
  }

  // `rows` rows of x against one row of each stream.
  template <int kCols, int kRows>
  void strip(const Loaded<W>* x, int64_t rows, const W* w, int64_t apart, Fetch fetch, float* results) const {
    for (; rows >= kRows; rows -= kRows, x += kRows * steps_ * kHalves, results += kRows * kBlockCols) {
      tile<kCols, kRows>(x, w, apart, fetch, results);
      fetch.ahead += fetch.share;
    }
    if constexpr (kRows > 1) {
      if (rows > 0) strip<kCols, kRows - 1>(x, rows, w, apart, fetch, results);
    }
  }

  template <int kCols, int kRows>
  __attribute__((always_inline)) void tile(const Loaded<W>* x, const W* w, int64_t apart, Fetch fetch,
                                           float* results) const {
    Totals<W> totals[kRows * kCols + 3] = {};  // rounded up for add_lanes
    const auto step = [&](const W* from, int64_t stride) __attribute__((always_inline)) {
#pragma GCC unroll 2
      for (int half = 0; half < kHalves; ++half) {
        // The shorter side of the tile stays in registers, while the other passes through one.
        constexpr bool kHoldsX = kRows < kCols;
        constexpr int kShort = kHoldsX ? kRows : kCols;
        const auto operand = [&](bool of_x, int index) __attribute__((always_inline)) {
          return of_x ? x[index] : load_half(from + index * stride, half);
        };
        Loaded<W> held[kShort];
#pragma GCC unroll 4
        for (int i = 0; i < kShort; ++i) held[i] = operand(kHoldsX, i);
#pragma GCC unroll 12
        for (int j = 0; j < kRows + kCols - kShort; ++j) {
          const Loaded<W> passing = operand(!kHoldsX, j);
#pragma GCC unroll 4
          for (int i = 0; i < kShort; ++i) {
            Totals<W>& total = totals[kHoldsX ? i * kCols + j : j * kCols + i];
            total = add_products(total, held[i], passing);
          }
        }
        x += kRows;
        if constexpr (kRows > 1) asm("" : "+r"(from));  // loading the words again is cheaper than spilling totals
      }
    };

    const W* const end = w + args_.k / kWidth * kWidth;
    const char* next = reinterpret_cast<const char*>(w) + fetch.ahead;
#pragma GCC unroll 1
    for (; w < end; w += kWidth, next += fetch.pace) {
#pragma GCC unroll 12
      for (int col = 0; col < kCols; ++col) __builtin_prefetch(next + col * apart * sizeof(W), 0, 2);
      step(w, apart);
    }
    if (const int64_t rest = args_.k % kWidth; rest > 0) {
      W padded[kCols * kWidth] = {};
      for (int col = 0; col < kCols; ++col) std::memcpy(padded + col * kWidth, w + col * apart, rest * sizeof(W));
      step(padded, kWidth);
    }

#pragma GCC unroll 8
    for (int first = 0; first < kRows * kCols; first += 4) {
      const Four sums = add_lanes(totals[first], totals[first + 1], totals[first + 2], totals[first + 3]);
#pragma GCC unroll 4
      for (int i = first; i < first + 4; ++i) {
        if (i < kRows * kCols) results[i % kCols * kBlock + i / kCols * kBlockCols] = sums[i - first];
      }
    }
  }

  // Scales a block of results, adds its bias, and rounds it into its place.
  template <typename Out>
  void finish(const float* block, int64_t first_row, int64_t rows, int64_t first_col, int64_t cols) const {
    for (int64_t row = first_row; row < first_row + rows; ++row, block += kBlockCols) {
      along_row(cols, [&](int64_t col, int64_t count) __attribute__((always_inline)) {
        Vec value = load(block + col, count);
        col += first_col;
        if constexpr (sizeof(W) == 1) value = unfused(value * (args_.x_scale[row] * load(args_.w_scale + col, count)));
        if (args_.bias != nullptr) value += load(static_cast<const Out*>(args_.bias) + col, count);
        store(row_of<Out>(args_.out, row) + col, value, count);
      });
    }
  }

  const Matmul& args_;
  const int64_t steps_;  // of kWidth, along a row
  Loaded<W>* const x_;
};

}  // namespace
}  // namespace flashcomm::kernels
