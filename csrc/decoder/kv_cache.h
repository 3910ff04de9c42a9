// Keys or values that grow in place. They are a [batch, heads, length, width] view of a longer buffer, so cropping
// them sets a length, and a sliding window moves along the buffer. Only when that is used up do they move to a new one.
#pragma once

#include <ATen/core/Tensor.h>

#include "flashcomm/export.h"

namespace flashcomm::decoder {

// Whether the buffer has `tokens` more positions behind the view.
FLASHCOMM_API bool has_room(const at::Tensor& past, int64_t tokens);

// A copy that has room for these, and for 64 more or a thirty-second more.
FLASHCOMM_API at::Tensor with_room(const at::Tensor& past, int64_t tokens);

// Lengthens the view itself by `tokens`, and drops all but its last `keep` positions, unless that is 0.
FLASHCOMM_API void advance(const at::Tensor& past, int64_t tokens, int64_t keep);

}  // namespace flashcomm::decoder
