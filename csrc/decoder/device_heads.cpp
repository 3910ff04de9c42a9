#include <ATen/ops/cat.h>

#include "compute/halves.h"
#include "compute/norm.h"
#include "decoder/heads.h"

namespace flashcomm::fast {

Heads split_heads_on_device(const at::Tensor& projected, int64_t batch, const HeadLayout& layout,
                            const HeadNorms& norms, const at::Tensor& cos, const at::Tensor& sin) {
  const int64_t length = projected.size(0) / batch, width = layout.width, rotated = cos.size(-1);
  check_heads(projected, {batch, layout.heads, length, width}, layout, norms, cos, sin);
  const at::Tensor c = cos.to(projected.scalar_type()).unsqueeze(2), s = sin.to(projected.scalar_type()).unsqueeze(2);
  const auto rotate = [&](const at::Tensor& x) {
    if (rotated == width) return rotate_on_device(x, c, s);
    return at::cat({rotate_on_device(x.slice(3, 0, rotated), c, s), x.slice(3, rotated)}, 3);
  };
  const auto normed = [&](const at::Tensor& x, const at::Tensor& weight) {
    if (!weight.defined()) return x;
    return norm_on_device(x, {.weight = weight, .eps = norms.epsilon}, {.offset = norms.offset}).values;
  };

  const int64_t step = layout.gated ? 2 : 1, first_key = step * layout.heads, first_value = first_key + layout.kv_heads;
  const at::Tensor all = projected.view({batch, length, first_value + layout.kv_heads, width});
  at::Tensor query, keys;
  if (layout.gated || norms.query.defined()) {
    query = rotate(normed(all.slice(2, 0, first_key, step), norms.query));
    keys = rotate(normed(all.slice(2, first_key, first_value), norms.key));
  } else {  // they lie side by side, so one launch rotates both
    const at::Tensor both = rotate(all.slice(2, 0, first_value));
    query = both.slice(2, 0, first_key);
    keys = both.slice(2, first_key);
  }
  return {query.transpose(1, 2), keys.transpose(1, 2), all.slice(2, first_value).transpose(1, 2)};
}

}  // namespace flashcomm::fast
