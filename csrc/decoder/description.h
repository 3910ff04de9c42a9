// A decoder layer as data. A family of models is another description, and not more code.
#pragma once

#include <optional>
#include <variant>

#include "compute/experts.h"
#include "weights/linear.h"

namespace flashcomm::decoder {

// x / sqrt(mean(x^2) + eps) * (offset + weight) + bias
struct RmsNorm {
  at::Tensor weight;  // undefined where a model has no such norm
  double eps = 0;
  double offset = 0;
  at::Tensor bias;

  bool defined() const { return weight.defined(); }
  Norm after_adding(const at::Tensor& residual) const { return {residual, weight, eps, offset}; }
  Norm alone() const { return after_adding({}); }
};

// This rank's heads. `in` gives a token's query heads, then its key heads, then its value heads. Windows and padding
// come as the mask, and the rotary tables as they are.
struct Attention {
  Linear in, out;
  int64_t width = 0;
  int64_t first_query = 0;      // the heads before this rank's own, which are a neighbour's
  std::vector<int64_t> served;  // how many of its own read each KV head
  bool gated = false;           // each query is followed by a gate for the head's result
  RmsNorm query_norm, key_norm;
  double scale = 1;
  double soft_cap = 0;

  int64_t heads() const { return out.in_features / width; }
  int64_t kv_heads() const { return std::ssize(served); }
  int64_t query_step() const { return gated ? 2 * width : width; }
  int64_t first_key_column() const { return in.w.size(1) - 2 * kv_heads() * width; }
};

// `in` gives the queries, keys and values, which are convolved; then z, beta and the decay. See kernels::GatedDelta.
struct GatedDelta {
  Linear in, out;
  at::Tensor conv, a_log, dt_bias;
  RmsNorm norm;
  int64_t key_heads = 0;
  int64_t key_width = 0;
};

struct GatedMlp {
  Linear in, out;
  kernels::Activation activation = kernels::Activation::kSilu;
};

// Each token takes the `top_k` experts of the largest softmax, and the shared one, weighted by a sigmoid.
struct Mixture {
  at::Tensor router;  // [experts, hidden]
  int64_t top_k = 0;
  bool normalizes = false;  // the weights of the chosen experts, so that they add up to 1
  Experts experts;
  std::optional<Experts> shared;
  at::Tensor shared_gate;  // [1, hidden]
  std::string wire;
};

// A block that the host computes, sum and all.
struct Foreign {};

// x += multiplier * after(body(before(x)))
struct Block {
  RmsNorm before;
  std::variant<Foreign, Attention, GatedDelta, GatedMlp, Mixture> body;
  RmsNorm after;
  double multiplier = 1;
};

struct Layer {
  Block mixer, feed_forward;
};

}  // namespace flashcomm::decoder
