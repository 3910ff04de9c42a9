// Appends to the keys or values of a dynamic cache without copying those that it holds.
#pragma once

#include <ATen/core/Tensor.h>

namespace flashcomm::fast {

// What `cat([past, new], 2)` returns, with the `tokens` new positions left for the caller to write. `past` is
// [batch, heads, length, width], and is not changed. The result is a view of a longer buffer, which the next call
// extends in place, unless another has done so already: appending to one copy of a cache never changes another.
at::Tensor extend_cache(const at::Tensor& past, int64_t tokens);

// Whether `extend_cache` would extend `past` in place.
bool has_room(const at::Tensor& past, int64_t tokens);

}  // namespace flashcomm::fast
