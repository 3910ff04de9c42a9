// One rank's share of a model's layers, run in one call for any number of tokens, on any device.
//
// It is built once, over the weights where they lie, and the caller builds another if they move. Its dense blocks make
// the same collective calls as the parallel layers do, so one rank may run a layer through those instead. Overlap and a
// Mixture do not, so for them the ranks must agree.
#pragma once

#include <span>
#include <string_view>

#include "compute/recycler.h"
#include "decoder/description.h"
#include "decoder/inputs.h"
#include "decoder/masks.h"
#include "flashcomm/export.h"

namespace flashcomm::decoder {

// The order in which a pass takes the same steps: plain, FC1 or overlap.
struct Schedule {
  int64_t batch = 0;
  int64_t length = 0;
  // FC1: between two blocks a rank holds only its own rows of this many tokens, padded to a multiple of `fc1_align`.
  int64_t fc1_tokens = 0;
  int64_t fc1_align = 1;
  // Overlap: the tokens are cut by position, and one part's sum travels while the next is computed. A block that
  // cannot be cut waits for all the parts, and runs whole.
  int64_t parts = 1;
};

class FLASHCOMM_API Decoder {
 public:
  // A layer that is left empty is never run. An empty name is for a rank that is alone.
  Decoder(std::vector<std::optional<Layer>> layers, RmsNorm last_norm, std::string group);

  // The output of as many layers from `first` on as there are `inputs`, in the shape of `x`: [batch, length, hidden],
  // or under FC1 [rows, hidden]. One thread may call it at a time.
  at::Tensor run(const at::Tensor& x, int64_t first, std::span<const LayerInputs> inputs, const Schedule& schedule,
                 Host& host);

  // The norm that follows the layers, if the decoder has been given it.
  at::Tensor norm(const at::Tensor& x) const;

  const Layer& layer(int64_t index) const;

 private:
  std::vector<std::optional<Layer>> layers_;
  RmsNorm last_norm_;
  std::string group_;
  Masks masks_;
  cpu::Recycler recycler_;
};

}  // namespace flashcomm::decoder
