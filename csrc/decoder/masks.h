// The attention masks of one pass, each read once however many layers share it.
#pragma once

#include <vector>

#include "decoder/inputs.h"
#include "kernels/kernels.h"

namespace flashcomm::decoder {

// The first position of part `index`, when `length` positions are cut into `parts`.
inline int64_t part_start(int64_t index, int64_t parts, int64_t length) {
  return index * length / parts;
}

class Masks {
 public:
  // Forgets the last pass's masks, and keeps their memory.
  void begin_pass(const Positions& all);

  // On the CPU, the keys that each query of the pass sees, as [batch, length]. Valid until the next call.
  const kernels::KeySpan* spans(const at::Tensor& mask, int64_t keys);

  // Whether no query sees a key of a later part. On an accelerator the host waits for the answer.
  bool allows_parts(const at::Tensor& mask, int64_t parts);

 private:
  struct Read {
    const void* mask;  // its identity, which the caller keeps alive
    int64_t keys;
    size_t first_span;
  };

  Positions all_;
  std::vector<Read> read_;
  std::vector<kernels::KeySpan> spans_;
  std::vector<std::pair<const void*, bool>> allowed_;
};

}  // namespace flashcomm::decoder
