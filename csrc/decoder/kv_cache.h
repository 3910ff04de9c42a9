// Keys or values that grow in place. They are a [batch, heads, length, width] view of a longer buffer, so cropping
// them sets a length.
//
// A sliding window is a ring over all the heads: each moves on into the positions that the next has left behind. When
// the last reaches the end, the pages in front of the first are given up for as many behind it, and no value is copied.
// Keys that only grow have room to double, which takes no memory until it is written.
#pragma once

#include <ATen/core/Tensor.h>

#include "flashcomm/export.h"

namespace flashcomm::decoder {

// Whether `tokens` more positions can be written behind a view that nobody shares. It may move the view's pages.
FLASHCOMM_API bool make_room(const at::Tensor& past, int64_t tokens);

// A copy that has room for these and more. `window` is the most positions that are kept between passes, or 0 for all.
FLASHCOMM_API at::Tensor with_room(const at::Tensor& past, int64_t tokens, int64_t window);

// Lengthens the view itself by `tokens`, and drops all but its last `keep` positions, unless that is 0.
FLASHCOMM_API void advance(const at::Tensor& past, int64_t tokens, int64_t keep);

}  // namespace flashcomm::decoder
