// The kernels of packed weights, compiled once per instruction set with FLASHCOMM_ISA as the build's name.
// Call no inline function of another header from here: the linker might keep this build's copy for every caller.
#include <utility>

#include "kernels/byte_products.h"
#include "kernels/packed.h"

namespace flashcomm::kernels {
namespace {

template <typename T>
void quantize_block(const T* in, InputBlock& out) {
  constexpr int kVectors = kBlockWidth / kLanes;
  // Compared as integers, a NaN is the largest magnitude, and so reaches the scale.
  using Quarter = int32_t __attribute__((vector_size(16)));
  const auto most = [](auto a, auto b) { return a > b ? a : b; };
  Ints magnitudes = {};
  for (int64_t i = 0; i < kVectors; ++i) magnitudes = most(magnitudes, Ints(load(in + i * kLanes)) & 0x7fffffff);
  Quarter four = {};
  for (int64_t i = 0; i < kLanes / 4; ++i)
    four = most(four, read<Quarter>(reinterpret_cast<char*>(&magnitudes) + 16 * i));
  four = most(four, Quarter{four[2], four[3], four[0], four[1]});
  const int32_t bits = most(four[0], four[1]);
  const auto largest = read<float>(&bits);

  const float steps = largest > 0x1p-100F ? 127 / largest : 0;
  Vec halves[2] = {};
  for (int64_t i = 0; i < kVectors; ++i) {
    constexpr float kRounder = 0x1.8p23F;  // adding it leaves the nearest whole number in the low bits
    using Narrow = int8_t __attribute__((vector_size(kLanes)));
    const Vec shifted = unfused(load(in + i * kLanes) * steps) + kRounder;
    write(out.codes + i * kLanes, __builtin_convertvector(__builtin_convertvector(Ints(shifted), Bits16), Narrow));
    halves[i / (kVectors / 2)] += shifted - kRounder;
  }
  const Four sums = add_lanes(halves[0] + halves[1], halves[0], halves[1], Vec{});
  out.scale = largest / 127;
  out.sum = sums[0] * out.scale;
  out.halves[0] = sums[1] * out.scale;
  out.halves[1] = sums[2] * out.scale;
}

void quantize(const QuantizeBlocks& args) {
  with_type(args.in.dtype, [&]<typename T>(T) {
    for (int64_t row = 0; row < args.rows; ++row) {
      for (int64_t block = 0; block < args.blocks; ++block) {
        const int64_t first = block * kBlockWidth;
        const T *in = row_of<T>(args.in, row), *values = in + smaller(first, args.cols);
        T gathered[kBlockWidth];
        if (args.order != nullptr || first + kBlockWidth > args.cols) {
          for (int64_t i = 0; i < kBlockWidth; ++i) {
            const int64_t col = args.order != nullptr ? args.order[first + i] : first + i;
            gathered[i] = col >= 0 && col < args.cols ? in[col] : T{};
          }
          values = gathered;
        }
        quantize_block(values, args.out[block * args.out_stride + row]);
      }
    }
  });
}

// Memory delivers a few long streams much faster than one, so several strips are multiplied side by side.
constexpr int64_t kStreams = 4, kPrefetchBytes = 768;

struct Streams {
  const uint8_t* first;
  int64_t apart;  // in bytes
  int64_t count;
};

// One vector's rows of one block of a strip. Its codes stay in registers while the rows of x pass by.
template <size_t kIndex>
class Block {
 public:
  static constexpr Encoding kEncoding = kEncodings[kIndex];
  static constexpr int64_t kGroupBytes = kEncoding.group_bytes(), kBytes = kEncoding.block_bytes();

  __attribute__((always_inline)) Block(const uint8_t* group, const uint8_t* block, int64_t lane) {
#pragma GCC unroll 8
    for (int64_t quad = 0; quad < 8; ++quad) codes_[quad] = codes_of(block + 4 * lane, quad);
    constexpr int64_t kFirst = kEncoding.code_bytes(), kWidth = kEncoding.parameter_bytes(0);
    const uint8_t *first = block + kFirst, *second = first + kStripRows * kWidth;
    constexpr float kZero = static_cast<float>(kEncoding.zero) - kLowered;
    if constexpr (kEncoding.scaling == Scaling::kHalves) {
      const Vec scale = floats<Float16>(group, lane);
      scale_ = scale * load_bytes<int8_t>(first + lane);
      other_ = scale * load_bytes<int8_t>(second + lane);
    } else if constexpr (kEncoding.scaling == Scaling::kTwoLevel) {
      scale_ = floats<Float16>(group, lane) * load_bytes<uint8_t>(first + lane);
      other_ = -(floats<Float16>(group, kStripRows + lane) * load_bytes<uint8_t>(second + lane));
    } else {
      scale_ = floats<Scale>(first, lane);
      if constexpr (kEncoding.scaling == Scaling::kPlain) other_ = scale_ * -kZero;
      if constexpr (kEncoding.scaling == Scaling::kOffset) other_ = floats<Scale>(second, lane);
      if constexpr (kEncoding.scaling == Scaling::kZero)
        other_ = scale_ * (kLowered - load_bytes<uint8_t>(second + lane));
    }
  }

  __attribute__((always_inline)) Vec add_product(Vec total, const InputBlock& x) const {
    if constexpr (kEncoding.scaling == Scaling::kHalves) {
      const auto half = [&](int64_t which) __attribute__((always_inline)) {
        const Vec products = widened(sum_of_products<kBits, 4>(codes_ + 4 * which, x.codes + 16 * which));
        return multiply_add(products, broadcast(x.scale),
                            broadcast(x.halves[which]) * -static_cast<float>(kEncoding.zero));
      };
      return multiply_add(half(1), other_, multiply_add(half(0), scale_, total));
    } else {
      const Vec products = widened(sum_of_products<kBits, 8>(codes_, x.codes));
      return multiply_add(products, scale_ * x.scale, multiply_add(other_, broadcast(x.sum), total));
    }
  }

 private:
  using Scale = std::conditional_t<kEncoding.scale == Dtype::kFloat32, float,
                                   std::conditional_t<kEncoding.scale == Dtype::kFloat16, Float16, BFloat16>>;
  static constexpr int kBits = kEncoding.level_bits != 0 ? kEncoding.level_bits : kEncoding.bits;
  static constexpr float kLowered = kBits == 8 && !kTakesUnsignedBytes ? 128 : 0;  // is taken off each code

  static Vec widened(Ints sums) { return __builtin_convertvector(sums, Vec); }

  template <typename T>
  static Vec floats(const uint8_t* plane, int64_t lane) {
    return load(reinterpret_cast<const T*>(plane) + lane);
  }

  static __attribute__((always_inline)) Bits32 codes_of(const uint8_t* words, int64_t quad) {
    const auto plane = [&](int64_t index) { return read<Bits32>(words + index * kPlaneBytes); };
    Bits32 codes = kEncoding.bits == 8 ? plane(quad) : (plane(quad / 2) >> (quad % 2 * 4)) & 0x0f0f0f0f;
    if constexpr (kEncoding.bits == 5 || kEncoding.bits == 6) {
      constexpr int64_t kHigh = kEncoding.bits - 4;
      const int64_t at = quad * kHigh % 8;
      const Bits32 high = plane(4 + quad * kHigh / 8);
      codes |= (at < 4 ? high << (4 - at) : high >> (at - 4)) & (kHigh == 1 ? 0x10101010 : 0x30303030);
    }
    if constexpr (kEncoding.level_bits != 0) codes = look_up(kEncoding.levels, codes);
    return kLowered != 0 ? codes ^ 0x80808080 : codes;
  }

  Bits32 codes_[8];
  Vec scale_;
  Vec other_;  // the offset, or the second half's scale
};

// Adds one strip of each stream to `totals`, which is [streams, vectors of a strip, m].
template <size_t kIndex, bool kIsOneRow>
void add_strips(const PackedMatmul& args, Streams streams, Vec* __restrict totals) {
  using Weights = Block<kIndex>;
  const int64_t rows = kIsOneRow ? 1 : args.m;
  int64_t group = 0, at = 0;
  for (int64_t block = 0; block < args.blocks; ++block, at += Weights::kBytes) {
    if (Weights::kGroupBytes > 0 && args.opens_group[block] != 0) {
      group = at;
      at += Weights::kGroupBytes;
    }
    const InputBlock* x = args.x + block * rows;
    Vec* total = totals;
    for (int64_t stream = 0; stream < streams.count; ++stream) {
      const uint8_t* strip = streams.first + stream * streams.apart;
#pragma GCC unroll 12
      for (int64_t line = 0; line < Weights::kBytes + Weights::kGroupBytes; line += 64) {
        __builtin_prefetch(strip + at + kPrefetchBytes + line, 0, 2);
      }
#pragma GCC unroll 1
      for (int64_t lane = 0; lane < kStripRows; lane += kLanes) {
        const Weights weights(strip + group, strip + at, lane);
#pragma GCC unroll 1
        for (int64_t row = 0; row < rows; ++row, ++total) *total = weights.add_product(*total, x[row]);
      }
    }
  }
}

// Adds the bias to one strip's totals, and rounds those that are wanted into their place.
template <typename Out>
void finish(const PackedMatmul& args, int64_t strip, const Vec* totals) {
  for (int64_t lane = 0; lane < kStripRows; lane += kLanes, totals += args.m) {
    const int64_t start = strip * kStripRows + lane - args.first, col = larger(start, 0);
    const int64_t count = smaller(start + kLanes, args.n) - col;
    for (int64_t row = 0; count > 0 && row < args.m; ++row) {
      Vec value = load(reinterpret_cast<const float*>(totals + row) + (col - start), count);
      if (args.bias != nullptr) value += load(static_cast<const Out*>(args.bias) + col, count);
      store(row_of<Out>(args.out, row) + col, value, count);
    }
  }
}

using AddStrips = void (*)(const PackedMatmul&, Streams, Vec*);

template <size_t... kIndex>
AddStrips kernel_for(const PackedMatmul& args, std::index_sequence<kIndex...> /*encodings*/) {
  static constexpr AddStrips kOneRow[] = {add_strips<kIndex, true>...}, kMore[] = {add_strips<kIndex, false>...};
  return (args.m == 1 ? kOneRow : kMore)[args.encoding];
}

void matmul(const PackedMatmul& args) {
  const AddStrips add = kernel_for(args, std::make_index_sequence<kEncodings.size()>());
  const int64_t vectors = kStripRows / kLanes * args.m, end = round_up(args.first + args.n, kStripRows) / kStripRows;
  Vec totals[kStreams * kStripRows / kLanes * kPackedRows];
  for (int64_t first = args.first / kStripRows; first < end;) {
    const int64_t count = smaller(kStreams, end - first), length = (end - first) / count;
    for (int64_t strip = first; strip < first + length; ++strip) {
      std::memset(totals, 0, count * vectors * sizeof(Vec));
      add(args, {args.strips + strip * args.strip_bytes, length * args.strip_bytes, count}, totals);
      with_type(args.out.dtype, [&]<typename Out>(Out) {
        for (int64_t stream = 0; stream < count; ++stream) {
          finish<Out>(args, strip + stream * length, totals + stream * vectors);
        }
      });
    }
    first += count * length;
  }
}

}  // namespace

#define FLASHCOMM_QUOTE(name) #name
#define FLASHCOMM_NAME(name) FLASHCOMM_QUOTE(name)

PackedKernels FLASHCOMM_ISA() {
  return {FLASHCOMM_NAME(FLASHCOMM_ISA), quantize, matmul};
}

}  // namespace flashcomm::kernels
