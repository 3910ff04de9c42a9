// What lies between the two matmuls of a gated-delta block, on the CPU.
#pragma once

#include "decoder/description.h"
#include "decoder/inputs.h"

namespace flashcomm::decoder {

// One layer's delta rule in one pass. The parts of the pass come to it in order, and each moves the states on.
class DeltaPass {
 public:
  DeltaPass(const GatedDelta& heads, const LayerInputs& inputs, const Positions& all);

  // From a part's projection to its [rows, heads * width] results.
  at::Tensor mix(const at::Tensor& projected, const Positions& part) const;

 private:
  const GatedDelta& heads_;
  const at::Tensor& is_real_;
  at::Tensor conv_state_, state_;
};

}  // namespace flashcomm::decoder
