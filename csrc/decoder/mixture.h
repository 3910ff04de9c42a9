// A mixture of experts on the CPU, from its router to its sum.
#pragma once

#include "decoder/ranks.h"

namespace flashcomm::decoder {

// Each token is routed by one rank, which tells the others, so no two can choose differently. The experts' results are
// summed in fp32. `x` and the result are the rows between two blocks, of which there are `tokens` on all ranks.
at::Tensor run_mixture(const Mixture& mixture, const at::Tensor& x, int64_t tokens, const Ranks& ranks);

}  // namespace flashcomm::decoder
