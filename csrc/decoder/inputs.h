// What a pass through the decoder is given beside its hidden states.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

namespace flashcomm::decoder {

// The positions from `begin` to `end` of each sequence. A matrix of them has each sequence's rows together.
struct Positions {
  int64_t batch = 0;
  int64_t begin = 0;
  int64_t end = 0;

  int64_t length() const { return end - begin; }
  int64_t rows() const { return batch * length(); }
};

// Each is [batch, KV heads, positions, width].
struct KeysValues {
  at::Tensor keys, values;
};

// Where a layer keeps what it remembers of earlier tokens.
enum class Memory {
  kNone,
  kSlots,          // in `slots` or in the states, which the decoder writes
  kHost,           // in a cache that Host::update_cache brings up to date
  kHostAppending,  // the same, and all that it does is append, so it can be called for each part of a pass
  kForeign,        // only the host's own block can keep it
};

struct LayerInputs {
  Memory memory = Memory::kNone;
  // For attention: [batch or 1, 1, length or 1, keys], true where a key is seen, or floating, which is added. Without
  // one, a single query sees all keys, and the n-th of several sees the first n.
  // For the delta rule: [batch, length] and contiguous, false for padding.
  at::Tensor mask;
  at::Tensor cos, sin;  // [batch or 1, length, at most a head's width]

  KeysValues slots;    // as kv_cache.h leaves them, with room for this pass
  int64_t window = 0;  // if not 0, the most positions of the slots that a pass can see, less one
  at::Tensor conv_state, state;

  // For a decode step of sequences that each have slots of their own, and so need no padding: the inputs of each.
  std::vector<LayerInputs> sequences = {};
};

// The program that runs the decoder.
class Host {
 public:
  virtual ~Host() = default;
  // The result of a layer's first or second block, in the shape of its input.
  virtual at::Tensor call_block(int64_t layer, bool is_mixer, const at::Tensor& normed) = 0;
  // Returns all that the queries may see.
  virtual KeysValues update_cache(int64_t layer, const KeysValues& fresh) = 0;
};

}  // namespace flashcomm::decoder
