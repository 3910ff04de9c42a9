// One rank's share of a linear layer, in any format.
#pragma once

#include <string>
#include <vector>

#include "compute/cpu.h"
#include "compute/norm.h"
#include "weights/format.h"

namespace flashcomm {

struct Linear {
  at::Tensor w;             // [in, out], a view of the layer's weight
  int64_t in_features = 0;  // which the shape of a packed weight does not tell
  std::optional<at::Tensor> bias;
  std::optional<at::Tensor> scale;   // of each output feature, if the format has them
  InputRange range;                  // by which x is quantised, if that was calibrated
  std::vector<int64_t> shard_sizes;  // every rank's share of the dimension that is split
  std::string fusion, comm_mode, wire;

  const Format& format() const { return format_of(cpu::dtype_of(w)); }

  // How a norm must leave its result for this layer to take it as it is.
  NormOptions input_options() const { return {.quantize = format().quantizes_x, .range = range}; }

  // `x` as the format's matmuls take it.
  Normed take(Normed x) const {
    if (format().quantizes_x && !x.scale.defined()) std::tie(x.values, x.scale) = quantize(x.values, range);
    return x;
  }
};

}  // namespace flashcomm
