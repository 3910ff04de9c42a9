// The matmul for many rows. Only isa.cpp includes this; see vec.h.
//
// x is transposed into panels, so that each lane of a vector is one of its rows. A few rows of the weight, a strip, are
// then broadcast against them. So the weight is read as it lies in an nn.Linear, and a matmul that is cut into chunks
// of rows is as fast as a whole one.
#pragma once

#include <utility>

#include "kernels/kernels.h"
#include "kernels/products.h"

namespace flashcomm::kernels {
namespace {

// A register tile is a strip against one panel of this many vectors.
constexpr int64_t kStripRows = 6, kPanelVectors = kRegisters == 32 ? 4 : 2;
// Depths are counted in words, the 32 bits of a lane.
constexpr int64_t kWordBytes = 4;
// A stretch of the panels stays in the L2 cache while a block of columns passes over it.
constexpr int64_t kStretchBytes = int64_t{256} << 10;

template <bool kHigh>
inline Bits32 interleave(Bits32 a, Bits32 b) {
  return [&]<size_t... kLane>(std::index_sequence<kLane...>) __attribute__((always_inline)) {
    return Bits32{(kLane % 2 == 0 ? a : b)[kLane / 2 + (kHigh ? kLanes / 2 : 0)]...};
  }(std::make_index_sequence<kLanes>());
}

inline __attribute__((always_inline)) void transpose(Bits32 (&square)[kLanes]) {
#pragma GCC unroll 4
  for (int64_t round = 1; round < kLanes; round *= 2) {
    Bits32 mixed[kLanes];
#pragma GCC unroll 8
    for (int64_t i = 0; i < kLanes / 2; ++i) {
      mixed[2 * i] = interleave<false>(square[i], square[i + kLanes / 2]);
      mixed[2 * i + 1] = interleave<true>(square[i], square[i + kLanes / 2]);
    }
#pragma GCC unroll 16
    for (int64_t i = 0; i < kLanes; ++i) square[i] = mixed[i];
  }
}

template <typename X, typename W>
class PanelMatmul {
 public:
  PanelMatmul(const Matmul& args, void* scratch)
      : args_(args),
        vectors_((args.m + kLanes - 1) / kLanes),
        words_((args.k + kStep<X> - 1) / kStep<X> * kLanes),
        totals_(static_cast<Total*>(scratch)),
        strip_(reinterpret_cast<Bits32*>(totals_ + kPanelCols * kMaxVectors)),
        panels_(strip_ + kStripRows * kPanelDepth / kLanes) {}

  void run() {
    pack();
    const int64_t most = smaller(kPanelDepth, kStretchBytes / kWordBytes / (vectors_ * kLanes)) / kLanes;
    const int64_t stretches = words_ == 0 ? 1 : (words_ / kLanes + most - 1) / most;
    const int64_t depth = (words_ / kLanes + stretches - 1) / stretches * kLanes;
    for (int64_t first = 0; first < args_.n; first += kPanelCols) {
      const int64_t cols = smaller(kPanelCols, args_.n - first);
      for (int64_t stretch = 0; stretch < stretches; ++stretch) {
        const int64_t word = stretch * depth;
        const W* next_block = stretch + 1 < stretches ? weight_at(first, word + depth) : weight_at(first + cols, 0);
        for (int64_t col = 0; col < cols; col += kStripRows) {
          const W* next = col + kStripRows < cols ? weight_at(first + col + kStripRows, word) : next_block;
          multiply_strip(first + col, word, smaller(depth, words_ - word), next, totals_ + col * vectors_);
        }
      }
      with_type(args_.out.dtype, [&]<typename Out>(Out) { finish<Out>(first, cols); });
    }
  }

 private:
  using Total = Totals<W>;
  static constexpr int64_t kPerWord = kStep<X> / kLanes, kMaxVectors = kPanelRows / kLanes;

  struct Strip {
    const char* data;
    int64_t row_bytes;
  };

  const W* weight_at(int64_t row, int64_t word) const {
    return static_cast<const W*>(args_.weight.data) + row * args_.weight.stride + word * kPerWord;
  }

  // A panel holds its vectors for the first word, then those for the second, and so on.
  void pack() {
    constexpr W kZeros[kStep<W>] = {};
    for (int64_t vector = 0; vector < vectors_; ++vector) {
      const int64_t first = vector / kPanelVectors * kPanelVectors, width = smaller(kPanelVectors, vectors_ - first);
      const int64_t rows = args_.m - vector * kLanes;
      const X* x = static_cast<const X*>(args_.x.data) + vector * kLanes * args_.x.stride;
      Bits32* to = panels_ + first * words_ + (vector - first);
      Total excess = {};
      for (int64_t k = 0; k < args_.k; k += kStep<X>, to += kLanes * width) {
        Bits32 square[kLanes];
        if (rows >= kLanes && k + kStep<X> <= args_.k) {
#pragma GCC unroll 16
          for (int64_t row = 0; row < kLanes; ++row) square[row] = Bits32(load(x + row * args_.x.stride + k));
        } else {
          for (int64_t row = 0; row < kLanes; ++row) {
            square[row] =
                row < rows ? Bits32(load(x + row * args_.x.stride + k, smaller(kStep<X>, args_.k - k))) : Bits32{};
          }
        }
        transpose(square);
#pragma GCC unroll 16
        for (int64_t word = 0; word < kLanes; ++word) {
          to[word * width] = square[word];
          if constexpr (kStep<W> == 4 * kLanes) excess = add_products(excess, Loaded<X>(square[word]), load(kZeros));
        }
      }
      starts_[vector] = Total{} - excess;
    }
  }

  // Adds the products of `depth` words of a strip to `totals`, and meanwhile fetches the `next` strip.
  void multiply_strip(int64_t first, int64_t word, int64_t depth, const W* next, Total* totals) {
    const bool is_whole = first + kStripRows <= args_.n && (word + depth) * kPerWord <= args_.k;
    Strip strip{reinterpret_cast<const char*>(weight_at(first, word)), args_.weight.stride * int64_t{sizeof(W)}};
    if (!is_whole || !std::is_same_v<X, W> || kPerWord * sizeof(W) != kWordBytes)
      strip = copy_strip(first, word, depth);
    for (int64_t vector = 0; vector < vectors_; vector += kPanelVectors) {
      const int64_t width = smaller(kPanelVectors, vectors_ - vector);
      const Bits32* panel = panels_ + vector * words_ + word * width;
      multiply_tile(width, panel, strip, depth, next, word == 0 ? starts_ + vector : nullptr, totals + vector);
    }
  }

  // For a strip that needs widening, raising or padding.
  Strip copy_strip(int64_t first, int64_t word, int64_t depth) {
    const int64_t length = smaller(depth * kPerWord, args_.k - word * kPerWord);
    for (int64_t row = 0; row < kStripRows; ++row) {
      const W* from = weight_at(smaller(first + row, args_.n - 1), word);
      Bits32* to = strip_ + row * depth / kLanes;
      int64_t k = 0;
      for (; k + kStep<W> <= length; k += kStep<W>) *to++ = Bits32(load(from + k));
      if (k < length) *to = Bits32(load(from + k, length - k));
    }
    return {reinterpret_cast<const char*>(strip_), depth * kWordBytes};
  }

  template <int64_t kWidth = kPanelVectors>
  void multiply_tile(int64_t width, const Bits32* panel, Strip strip, int64_t depth, const W* next, const Total* starts,
                     Total* totals) const {
    if constexpr (kWidth > 1) {
      if (width < kWidth) return multiply_tile<kWidth - 1>(width, panel, strip, depth, next, starts, totals);
    }
    const int64_t vectors = vectors_, stride = args_.weight.stride;
    Total tile[kStripRows * kWidth];
#pragma GCC unroll 24
    for (int i = 0; i < kStripRows * kWidth; ++i) {
      tile[i] = starts != nullptr ? starts[i % kWidth] : totals[i / kWidth * vectors + i % kWidth];
    }
    for (const char* end = strip.data + depth * kWordBytes; strip.data < end; next += kStep<W>) {
#pragma GCC unroll 6
      for (int row = 0; row < kStripRows; ++row) __builtin_prefetch(next + row * stride, 0, 2);
#pragma GCC unroll 4
      for (int64_t word = 0; word < kLanes; ++word, panel += kWidth, strip.data += kWordBytes) {
        Loaded<X> x[kWidth];
#pragma GCC unroll 4
        for (int vector = 0; vector < kWidth; ++vector) x[vector] = Loaded<X>(panel[vector]);
#pragma GCC unroll 6
        for (int row = 0; row < kStripRows; ++row) {
          const auto weight = Loaded<W>(Bits32{} + read<uint32_t>(strip.data + row * strip.row_bytes));
#pragma GCC unroll 4
          for (int vector = 0; vector < kWidth; ++vector) {
            tile[row * kWidth + vector] = add_products(tile[row * kWidth + vector], x[vector], weight);
          }
        }
      }
    }
#pragma GCC unroll 24
    for (int i = 0; i < kStripRows * kWidth; ++i) totals[i / kWidth * vectors + i % kWidth] = tile[i];
  }

  // Transposes a block of totals back, scales it, adds its bias, and rounds it into its place.
  template <typename Out>
  void finish(int64_t first, int64_t cols) const {
    const Matmul args = args_;
    for (int64_t row = 0; row < args.m; row += kLanes) {
      const int64_t rows = smaller(kLanes, args.m - row);
      along_row(cols, [&](int64_t col, int64_t count) __attribute__((always_inline)) {
        Bits32 square[kLanes];
#pragma GCC unroll 16
        for (int64_t i = 0; i < kLanes; ++i) square[i] = Bits32(totals_[(col + i) * vectors_ + row / kLanes]);
        transpose(square);
        col += first;
        const Vec bias = args.bias != nullptr ? load(static_cast<const Out*>(args.bias) + col, count) : Vec{};
        const Vec w_scale = args.w_scale != nullptr ? load(args.w_scale + col, count) : Vec{};
        for (int64_t i = 0; i < rows; ++i) {
          Vec value = __builtin_convertvector(Total(square[i]), Vec);
          if constexpr (sizeof(W) == 1) value = unfused(value * (args.x_scale[row + i] * w_scale));
          store(static_cast<Out*>(args.out.data) + (row + i) * args.out.stride + col, value + bias, count);
        }
      });
    }
  }

  const Matmul& args_;
  const int64_t vectors_, words_;
  Total* const totals_;  // [columns of a block, vectors]
  Bits32* const strip_;
  Bits32* const panels_;
  Total starts_[kMaxVectors];  // zero, less what raising an int8 weight adds
};

}  // namespace
}  // namespace flashcomm::kernels
