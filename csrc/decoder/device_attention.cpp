// Attention on an accelerator, from the vendor's kernels and torch's scaled dot-product attention.
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <ATen/ops/sigmoid.h>

#include "compute/halves.h"
#include "decoder/attention.h"

namespace flashcomm::decoder {
namespace {

struct DeviceHeads {
  at::Tensor queries;  // [batch, heads, length, width]
  KeysValues fresh;
};

// `all` is the projection as [batch, length, heads, width]. The results may be views of it.
DeviceHeads split_on_device(const Attention& heads, const at::Tensor& all, const at::Tensor& cos,
                            const at::Tensor& sin) {
  const int64_t rotated = cos.size(-1), step = heads.query_step() / heads.width;
  const auto rotate = [&](const at::Tensor& x) {
    if (rotated == heads.width) return rotate_on_device(x, cos, sin);
    return at::cat({rotate_on_device(x.slice(3, 0, rotated), cos, sin), x.slice(3, rotated)}, 3);
  };
  const auto normed = [](const at::Tensor& x, const RmsNorm& norm) {
    return norm.defined() ? local_norm(x, norm.alone()).values : x;
  };
  const int64_t first = step * heads.first_query, end = first + step * heads.heads();
  const int64_t first_key = heads.first_key_column() / heads.width, first_value = first_key + heads.kv_heads();
  at::Tensor queries, keys;
  if (heads.gated || heads.query_norm.defined()) {
    queries = rotate(normed(all.slice(2, first, end, step), heads.query_norm));
    keys = rotate(normed(all.slice(2, first_key, first_value), heads.key_norm));
  } else {  // they lie side by side, so one launch rotates both
    const at::Tensor both = rotate(all.slice(2, 0, first_value));
    queries = both.slice(2, first, end);
    keys = both.slice(2, first_key);
  }
  return {queries.transpose(1, 2), {keys.transpose(1, 2), all.slice(2, first_value).transpose(1, 2)}};
}

// A call for each run of KV heads that serve equally many query heads.
at::Tensor attend_on_device(const Attention& heads, const at::Tensor& queries, const KeysValues& seen,
                            const at::Tensor& mask) {
  const at::IntArrayRef sizes = queries.sizes();
  const std::array flat{sizes[0] * sizes[2], sizes[1] * sizes[3]};
  if (sizes[1] == 0) return queries.new_empty(flat);
  std::optional<at::Tensor> bias;
  if (mask.defined()) bias = mask.is_floating_point() ? mask.to(queries.scalar_type()) : mask;
  at::Tensor out;
  for (int64_t first = 0, end = 0, head = 0; first < heads.kv_heads(); first = end) {
    while (end < heads.kv_heads() && heads.served[end] == heads.served[first]) ++end;
    const int64_t count = (end - first) * heads.served[first];
    const at::Tensor run = at::scaled_dot_product_attention(
        queries.narrow(1, head, count), seen.keys.slice(1, first, end).to(queries.scalar_type()),
        seen.values.slice(1, first, end).to(queries.scalar_type()), bias, 0, !bias && sizes[2] > 1, heads.scale,
        heads.served[first] > 1);
    if (count == sizes[1]) return run.transpose(1, 2).reshape(flat);
    if (!out.defined()) out = queries.new_empty({sizes[0], sizes[2], sizes[1], sizes[3]});
    out.narrow(2, head, count).copy_(run.transpose(1, 2));
    head += count;
  }
  return out.view(flat);
}

}  // namespace

// A part's mask, over the keys up to its own.
at::Tensor AttentionPass::mask_on_device(const Positions& part, const at::Tensor& keys) const {
  check_mask(keys.size(2) + all_.end - part.end);
  if (part.length() == all_.end) return inputs_.mask;
  if (inputs_.mask.defined()) return inputs_.mask.slice(2, part.begin, part.end).slice(3, 0, keys.size(2));
  if (part.begin == 0) return {};
  const at::Tensor index = at::arange(part.end, keys.options().dtype(at::kLong));
  return index.le(index.slice(0, part.begin).unsqueeze(1)).view({1, 1, part.length(), part.end});
}

at::Tensor AttentionPass::mix_on_device(const at::Tensor& projected, const Positions& part) {
  const at::Tensor all = projected.view({part.batch, part.length(), projected.size(1) / heads_.width, heads_.width});
  const auto angles = [&](const at::Tensor& table) {
    return table.slice(1, part.begin, part.end).to(projected.scalar_type()).unsqueeze(2);
  };
  const auto [queries, fresh] = split_on_device(heads_, all, angles(inputs_.cos), angles(inputs_.sin));
  if (inputs_.memory != Memory::kNone) {
    held_ = host_.update_cache(layer_, fresh);
  } else if (part.begin == 0) {
    held_ = fresh;
  } else {
    held_ = {at::cat({held_.keys, fresh.keys}, 2), at::cat({held_.values, fresh.values}, 2)};
  }
  at::Tensor mixed = attend_on_device(heads_, queries, held_, mask_on_device(part, held_.keys));
  if (!heads_.gated) return mixed;
  const int64_t first = 2 * heads_.first_query + 1;
  return at::sigmoid(all.slice(2, first, first + 2 * heads_.heads() - 1, 2)).reshape(mixed.sizes()).mul_(mixed);
}

}  // namespace flashcomm::decoder
