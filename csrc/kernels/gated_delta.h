// The gated delta rule, a token after another. Only isa.cpp includes this; see vec.h.
//
// For each token, a head's state S decays, and then takes up what it failed to predict of the value:
//   S *= decay;  S += key * (beta * (value - S^T key))^T;  out = S^T query
// The columns of S are independent, so a strip of them stays in the nearest cache for a whole chunk of tokens.
#pragma once

#include "kernels/kernels.h"
#include "kernels/vec.h"

namespace flashcomm::kernels {
namespace {

template <typename T>
class DeltaRule {
 public:
  DeltaRule(const GatedDelta& args, void* scratch)
      : args_(args),
        channels_(2 * args.key_width + args.heads * args.value_width),
        pitch_(round_up(channels_, kLanes)),
        runs_{{args.columns.query, 0, args.key_width},
              {args.columns.key, args.key_width, args.key_width},
              {args.columns.value, 2 * args.key_width, args.heads * args.value_width}},
        taps_(static_cast<float*>(scratch)),
        inputs_(taps_ + args.taps * pitch_),
        mixed_(inputs_ + (args.taps + kDeltaTokens) * pitch_),
        by_channel_(mixed_ + kDeltaTokens * pitch_) {}

  void run() {
    read_by_tap(static_cast<const T*>(args_.conv_weight), taps_);
    read_by_tap(static_cast<const T*>(args_.conv_state), inputs_);
    for (int64_t first = 0; first < args_.tokens; first += kDeltaTokens) {
      const int64_t tokens = smaller(kDeltaTokens, args_.tokens - first);
      for (int64_t token = 0; token < tokens; ++token) convolve(first, token);
      std::memmove(inputs_, inputs_ + tokens * pitch_, args_.taps * pitch_ * sizeof(float));
      for (int64_t head = 0; head < args_.heads; ++head) run_head(head, first, tokens);
    }
    for_each_tap([&](int64_t by_tap, int64_t by_channel) { by_channel_[by_channel] = inputs_[by_tap]; });
    for (const Run& run : runs_) {
      T* state = static_cast<T*>(args_.conv_state) + run.column * args_.taps;
      convert_row(by_channel_ + run.channel * args_.taps, run.count * args_.taps, state);
    }
  }

 private:
  static constexpr int64_t kUsualTaps = 4, kStateStreams = 8, kLine = 64 / sizeof(float);

  // Adjacent columns of the input, and where they lie among our channels.
  struct Run {
    int64_t column, channel, count;
  };
  struct Gates {
    float decay, beta;
  };

  template <typename Body>
  void for_each_tap(const Body& body) const {
    const int64_t taps = args_.taps, channels = channels_, pitch = pitch_;
    if (taps == kUsualTaps) {  // which the compiler turns into shuffles
#pragma GCC ivdep
      for (int64_t channel = 0; channel < channels; ++channel) {
#pragma GCC unroll 4
        for (int64_t tap = 0; tap < kUsualTaps; ++tap) body(tap * pitch + channel, channel * kUsualTaps + tap);
      }
      return;
    }
    for (int64_t tap = 0; tap < taps; ++tap) {
      for (int64_t channel = 0; channel < channels; ++channel) body(tap * pitch + channel, channel * taps + tap);
    }
  }

  void read_by_tap(const T* from, float* to) const {
    for (const Run& run : runs_) {
      convert_row(from + run.column * args_.taps, run.count * args_.taps, by_channel_ + run.channel * args_.taps);
    }
    for_each_tap([&](int64_t by_tap, int64_t by_channel) { to[by_tap] = by_channel_[by_channel]; });
  }

  Vec input(int64_t token, int64_t column, int64_t count) const {
    const bool is_real = args_.is_real == nullptr || args_.is_real[token];
    return is_real ? load(row_of<T>(args_.in, token) + column, count) : Vec{};
  }

  // Leaves a token's query and key, of unit length, and its values in `mixed_`.
  void convolve(int64_t first, int64_t token) {
    float *newest = inputs_ + (args_.taps + token) * pitch_, *out = mixed_ + token * pitch_;
    for (const Run& run : runs_) {
      along_row(run.count, [&](int64_t col, int64_t count) {
        store(newest + run.channel + col, input(first + token, run.column + col, count), count);
      });
    }
    along_row(channels_, [&](int64_t col, int64_t count) {
      Vec total = {};
      for (int64_t tap = 0; tap < args_.taps; ++tap) {
        total += load(taps_ + tap * pitch_ + col, count) * load(inputs_ + (token + 1 + tap) * pitch_ + col, count);
      }
      store(out + col, silu(total));
    });
    const int64_t width = args_.key_width;
    const auto normalize = [&](float* row, float length) {
      const float factor = length / __builtin_sqrtf(add_lanes(squares_of(row, width)) + 1e-6F);
      along_row(width, [&](int64_t col, int64_t count) { store(row + col, load(row + col, count) * factor, count); });
    };
    normalize(out, 1 / __builtin_sqrtf(static_cast<float>(width)));
    normalize(out + width, 1);
    Vec products = {};
    along_row(width,
              [&](int64_t col, int64_t count) { products += load(out + col, count) * load(out + width + col, count); });
    query_dot_key_[token] = add_lanes(products);
  }

  // Each token's result replaces its value in `mixed_`, and is then normed into its place.
  void run_head(int64_t head, int64_t first, int64_t tokens) {
    const int64_t width = args_.value_width;
    float* state = args_.state + head * args_.key_width * width;
    const float rate = __builtin_expf(load(static_cast<const T*>(args_.a_log) + head, 1)[0]);
    const float bias = load(static_cast<const T*>(args_.dt_bias) + head, 1)[0];
    for (int64_t token = 0; token < tokens; ++token) {
      const float a = input(first + token, args_.columns.decay + head, 1)[0] + bias;
      const float b = input(first + token, args_.columns.beta + head, 1)[0];
      const float softplus = a > 20 ? a : __builtin_log1pf(__builtin_expf(a));
      gates_[token] = {__builtin_expf(-rate * softplus), 1 / (1 + __builtin_expf(-b))};
    }
    // Strips would fetch the state from memory in the slowest order, and several streams are the fastest.
    const int64_t stretch = first == 0 ? args_.key_width * width / kStateStreams : 0;
    for (int64_t i = 0; i < stretch; i += kLine) {
      for (int64_t stream = 0; stream < kStateStreams; ++stream) __builtin_prefetch(state + stream * stretch + i, 0, 2);
    }

    float* values = mixed_ + 2 * args_.key_width + head * width;
    int64_t col = 0;
    for (; col + 4 * kLanes <= width; col += 4 * kLanes) strip<4>(state + col, values + col, tokens, kLanes);
    for (; col < width; col += kLanes) strip<1>(state + col, values + col, tokens, smaller(kLanes, width - col));

    for (int64_t token = first; token < first + tokens; ++token, values += pitch_) {
      const float mean = add_lanes(squares_of(values, width)) / static_cast<float>(width);
      const float factor = 1 / __builtin_sqrtf(mean + args_.epsilon);
      along_row(width, [&](int64_t at, int64_t count) {
        const Vec normed =
            load(values + at, count) * factor * load(static_cast<const T*>(args_.norm_weight) + at, count);
        const Vec gate = silu(input(token, args_.columns.z + head * width + at, count));
        store(row_of<T>(args_.out, token) + head * width + at, normed * gate, count);
      });
    }
  }

  // The result is what the old state gives for the query, plus what the update adds. So one pass only reads the state,
  // and the other only updates it.
  template <int kVectors>
  __attribute__((always_inline)) void strip(float* state, float* values, int64_t tokens, int64_t count) const {
    const int64_t rows = args_.key_width, stride = args_.value_width;
    for (int64_t token = 0; token < tokens; ++token, values += pitch_) {
      const float *query = mixed_ + token * pitch_, *key = query + rows;
      const auto [decay, beta] = gates_[token];
      Vec by_query[kVectors] = {}, by_key[kVectors] = {}, update[kVectors];
      for (int64_t row = 0; row < rows; ++row) {
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) {
          const Vec old = load(state + row * stride + v * kLanes, count);
          by_query[v] += old * query[row];
          by_key[v] += old * key[row];
        }
      }
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        update[v] = (load(values + v * kLanes, count) - by_key[v] * decay) * beta;
        store(values + v * kLanes, by_query[v] * decay + update[v] * query_dot_key_[token], count);
      }
      for (int64_t row = 0; row < rows; ++row) {
        const float weight = key[row];
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) {
          float* place = state + row * stride + v * kLanes;
          store(place, load(place, count) * decay + update[v] * weight, count);
        }
      }
    }
  }

  const GatedDelta& args_;
  const int64_t channels_, pitch_;  // ours: the query, the key and the values
  const Run runs_[3];
  float* const taps_;        // [taps, pitch]
  float* const inputs_;      // [taps + kDeltaTokens, pitch]: those before the chunk, and then its own
  float* const mixed_;       // [kDeltaTokens, pitch]
  float* const by_channel_;  // [channels, taps]
  Gates gates_[kDeltaTokens];
  float query_dot_key_[kDeltaTokens];
};

}  // namespace
}  // namespace flashcomm::kernels
