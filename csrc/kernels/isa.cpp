// The kernels, compiled once per instruction set with FLASHCOMM_ISA as the build's name.
// Call no inline function of another header from here: the linker might keep this build's copy for every caller.
#include "kernels/attention.h"
#include "kernels/dot_matmul.h"
#include "kernels/gated_delta.h"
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

void dot_matmul(const Matmul& args, void* scratch) {
  if (args.weight.dtype == Dtype::kInt8) return DotMatmul<int8_t>(args, scratch).run();
  if (args.weight.dtype == Dtype::kBFloat16) return DotMatmul<NarrowBFloat16>(args, scratch).run();
  if (args.weight.dtype == Dtype::kFloat16) return DotMatmul<Float16>(args, scratch).run();
  DotMatmul<float>(args, scratch).run();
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
  const float factor = 1 / __builtin_sqrtf(add_lanes(squares) / static_cast<float>(cols) + epsilon);
  along_row(cols, [&](int64_t col, int64_t count) __attribute__((always_inline)) {
    store(out + col, load(in + col, count) * factor * (load(weight + col, count) + offset), count);
  });
}

void rms_norm(const RmsNorm& args) {
  with_type(args.in.dtype, [&]<typename T>(T) {
    for (int64_t row = 0; row < args.rows; ++row) {
      const T* in = static_cast<const T*>(args.in.data) + row * args.in.stride;
      normalize_row(in, squares_of(in, args.cols), static_cast<const T*>(args.weight), args.epsilon, args.offset,
                    args.cols, static_cast<T*>(args.out.data) + row * args.out.stride);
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
    normalize_row(new_residual, squares, static_cast<const T*>(norm.weight), norm.epsilon, norm.offset, args.cols,
                  static_cast<T*>(args.out.data) + row * args.out.stride);
  }
}

void sum_and_norm(const Sum& args, const AddNorm& norm) {
  with_type(args.out.dtype, [&]<typename T>(T) {
    if (args.first_part.dtype == Dtype::kFloat32) return sum_and_norm_rows<float, T>(args, norm);
    sum_and_norm_rows<T, T>(args, norm);
  });
}

void gate(const Gate& args) {
  with_type(args.in.dtype, [&]<typename T>(T) {
    for (int64_t row = 0; row < args.rows; ++row) {
      const T* gates = static_cast<const T*>(args.in.data) + row * args.in.stride;
      const T* ups = gates + args.cols;
      T* out = static_cast<T*>(args.out.data) + row * args.out.stride;
      along_row(args.cols, [&](int64_t col, int64_t count) __attribute__((always_inline)) {
        const Vec x = load(gates + col, count);
        const Vec activated = args.activation == Activation::kSilu ? silu(x) : gelu_tanh(x);
        store(out + col, activated * load(ups + col, count), count);
      });
    }
  });
}

template <typename T>
void rotate_head(const Rotate& args, const T* in, T* out) {
  const auto *weight = static_cast<const T*>(args.weight), *cos = static_cast<const T*>(args.cos);
  const auto* sin = static_cast<const T*>(args.sin);
  const float mean = weight != nullptr ? add_lanes(squares_of(in, args.width)) / static_cast<float>(args.width) : 1;
  const float factor = 1 / __builtin_sqrtf(mean + args.epsilon);
  const auto normed = [&](int64_t col, int64_t count) __attribute__((always_inline)) {
    const Vec x = load(in + col, count);
    return weight != nullptr ? x * factor * (load(weight + col, count) + args.offset) : x;
  };
  const int64_t half = args.rotated / 2;
  along_row(half, [&](int64_t low, int64_t count) {
    const int64_t high = low + half;
    const Vec a = normed(low, count), b = normed(high, count);
    store(out + low, a * load(cos + low, count) - b * load(sin + low, count), count);
    store(out + high, b * load(cos + high, count) + a * load(sin + high, count), count);
  });
  along_row(args.width - args.rotated, [&](int64_t col, int64_t count) {
    store(out + args.rotated + col, normed(args.rotated + col, count), count);
  });
}

void rotate(const Rotate& args) {
  with_type(args.in.dtype, [&]<typename T>(T) {
    for (int64_t head = 0; head < args.heads; ++head)
      rotate_head(args, row_of<T>(args.in, head), row_of<T>(args.out, head));
  });
}

void attend(const Attend& args, void* scratch) {
  with_type(args.query.dtype, [&]<typename T>(T) {
    if (args.tokens > 1 && args.tokens * args.heads > kLanes) return ManyQueries<T>(args, scratch).run();
    for (int64_t token = 0; token < args.tokens; ++token) OneToken<T>(args, token, scratch).run();
  });
}

void gated_delta(const GatedDelta& args, void* scratch) {
  with_type(args.in.dtype, [&]<typename T>(T) { DeltaRule<T>(args, scratch).run(); });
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
          dot_matmul,
          panel_matmul,
          quantize,
          rms_norm,
          gate,
          rotate,
          attend,
          gated_delta,
          wire_encode,
          wire_sum};
}

}  // namespace flashcomm::kernels
