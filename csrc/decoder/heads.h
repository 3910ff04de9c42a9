// What lies between the two matmuls of an attention block.
#pragma once

#include <ATen/core/Tensor.h>

namespace flashcomm::fast {

// How a rank's merged projection lays out one token: its query heads, then its key heads, then its value heads.
struct HeadLayout {
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t width = 0;
  bool gated = false;  // each query is followed by a gate of the same width
};

// The RMS norm of each query and key head, if the weights are defined.
struct HeadNorms {
  at::Tensor query;
  at::Tensor key;
  float epsilon = 0;
  float offset = 0;
};

struct Heads {
  at::Tensor query;  // [batch, heads, length, width], as are the others
  at::Tensor keys;
  at::Tensor values;
};

// On the CPU, norms and rotates the heads of `projected`, which is [batch * length, features], into the last `length`
// positions of `out`. `cos` and `sin` are [batch or 1, length, at most width].
void split_heads(const at::Tensor& projected, const HeadLayout& layout, const HeadNorms& norms, const at::Tensor& cos,
                 const at::Tensor& sin, const Heads& out);

// The same on an accelerator, without any past positions. The results may be views of `projected`.
Heads split_heads_on_device(const at::Tensor& projected, int64_t batch, const HeadLayout& layout,
                            const HeadNorms& norms, const at::Tensor& cos, const at::Tensor& sin);

// Refuses arguments of the two above that do not give queries of these sizes.
void check_heads(const at::Tensor& projected, at::IntArrayRef query, const HeadLayout& layout, const HeadNorms& norms,
                 const at::Tensor& cos, const at::Tensor& sin);

// torch's scaled dot-product attention, as [batch * length, heads * width]. KV head `i` serves `served[i]` query
// heads. Without a mask, several queries attend causally.
at::Tensor attend(const Heads& heads, const std::optional<at::Tensor>& mask, double scale, at::IntArrayRef served);

}  // namespace flashcomm::fast
