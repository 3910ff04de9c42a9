// What lies between the two matmuls of an attention block.
#pragma once

#include "decoder/description.h"
#include "decoder/inputs.h"
#include "decoder/masks.h"

namespace flashcomm::decoder {

// One layer's attention in one pass. The parts of the pass come to it in order, each to see the keys of the earlier.
class AttentionPass {
 public:
  AttentionPass(const Attention& heads, const LayerInputs& inputs, const Positions& all, Masks& masks, Host& host,
                int64_t layer);

  bool allows_parts(int64_t parts) const;

  // From a part's projection to its [rows, heads * width] results.
  at::Tensor mix(const at::Tensor& projected, const Positions& part) {
    return projected.is_cpu() ? mix_on_cpu(projected, part) : mix_on_device(projected, part);
  }

 private:
  // A [batch, KV heads, positions, width] tensor from some position on.
  struct Rows {
    const at::Tensor& tensor;
    int64_t first;

    kernels::Output at(int64_t sequence, int64_t head, int64_t position) const;
  };

  void check_mask(int64_t keys) const;

  at::Tensor mix_on_cpu(const at::Tensor& projected, const Positions& part);
  at::Tensor split_heads(const at::Tensor& projected, const Positions& part, Rows keys, Rows values) const;
  at::Tensor attend(const at::Tensor& queries, const at::Tensor& projected, const Positions& part, Rows keys,
                    Rows values, int64_t count) const;

  at::Tensor mix_on_device(const at::Tensor& projected, const Positions& part);
  at::Tensor mask_on_device(const Positions& part, const at::Tensor& keys) const;

  const Attention& heads_;
  const LayerInputs& inputs_;
  const Positions all_;
  Masks& masks_;
  Host& host_;
  const int64_t layer_;
  KeysValues held_;  // where there are no slots
};

}  // namespace flashcomm::decoder
