#include "decoder/heads.h"

#include <ATen/Dispatch.h>
#include <ATen/Parallel.h>
#include <ATen/ops/scaled_dot_product_attention.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <vector>

#include "compute/cpu.h"
#include "compute/local_mm.h"

namespace flashcomm::fast {
namespace {

using at::Tensor;

// One head of one token, kept in fp32 between its norm and its rotation.
template <typename T>
class HeadRow {
 public:
  HeadRow(int64_t width, int64_t rotated) : row_(width), half_(rotated / 2) {}

  void load(const T* in, const T* weight, const HeadNorms& norms) {
    std::copy_n(in, row_.size(), row_.begin());
    if (weight == nullptr) return;
    float squares = 0;
    for (const float value : row_) squares += value * value;
    const float factor = 1 / std::sqrt(squares / static_cast<float>(row_.size()) + norms.epsilon);
    for (size_t i = 0; i < row_.size(); ++i) row_[i] *= factor * (static_cast<float>(weight[i]) + norms.offset);
  }

  void rotate_into(T* __restrict out, const T* __restrict cos, const T* __restrict sin) const {
    const float* __restrict row = row_.data();
    for (int64_t low = 0, high = half_; low < half_; ++low, ++high) {
      out[low] = row[low] * static_cast<float>(cos[low]) - row[high] * static_cast<float>(sin[low]);
      out[high] = row[high] * static_cast<float>(cos[high]) + row[low] * static_cast<float>(sin[high]);
    }
    std::copy(row + 2 * half_, row + row_.size(), out + 2 * half_);
  }

 private:
  std::vector<float> row_;
  int64_t half_;
};

template <typename T>
void split_rows(const Tensor& projected, const HeadLayout& layout, const HeadNorms& norms, const Tensor& cos,
                const Tensor& sin, const Heads& out) {
  const int64_t length = out.query.size(2), width = layout.width, rotated = cos.size(2);
  const auto weight_of = [](const Tensor& weight) { return weight.defined() ? weight.const_data_ptr<T>() : nullptr; };
  const T *query_weight = weight_of(norms.query), *key_weight = weight_of(norms.key);
  at::parallel_for(0, projected.size(0), 32, [&](int64_t begin, int64_t end) {
    HeadRow<T> row(width, rotated);
    for (int64_t token = begin; token < end; ++token) {
      const int64_t batch = token / length, position = token % length;
      const int64_t angle = (batch % cos.size(0) * length + position) * rotated;
      const T *c = cos.const_data_ptr<T>() + angle, *s = sin.const_data_ptr<T>() + angle;
      const T* in = projected.const_data_ptr<T>() + token * projected.stride(0);
      const auto to = [&](const Tensor& heads, int64_t head) {
        const int64_t index = heads.size(2) - length + position;
        return static_cast<T*>(heads.data_ptr()) + batch * heads.stride(0) + head * heads.stride(1) +
               index * heads.stride(2);
      };
      for (int64_t head = 0; head < layout.heads; ++head, in += layout.gated ? 2 * width : width) {
        row.load(in, query_weight, norms);
        row.rotate_into(to(out.query, head), c, s);
      }
      for (int64_t head = 0; head < layout.kv_heads; ++head, in += width) {
        row.load(in, key_weight, norms);
        row.rotate_into(to(out.keys, head), c, s);
      }
      for (int64_t head = 0; head < layout.kv_heads; ++head, in += width) std::copy_n(in, width, to(out.values, head));
    }
  });
}

// One query for each head. Those that share a KV head go in as its rows, so that its keys are read once.
Tensor attend_one(const Heads& heads, const std::optional<Tensor>& mask, double scale, at::IntArrayRef served) {
  const int64_t batch = heads.query.size(0), count = heads.query.size(1), width = heads.query.size(3);
  const int64_t group = std::ranges::max(served), kv_heads = std::ssize(served), before = group - served.front();
  const int64_t size = heads.query.element_size();
  const Tensor query = cpu::empty({batch, kv_heads, group, width}, heads.query.scalar_type());
  // Calls `copy` with the bytes of each real head in a dense tensor, and in one whose groups are padded.
  const auto for_each_head = [&](const Tensor& dense, const Tensor& padded, const auto& copy) {
    for (int64_t head = 0; head < batch * count; ++head) {
      const int64_t slot = before + head % count;
      const int64_t index =
          head / count * padded.stride(0) + slot / group * padded.stride(1) + slot % group * padded.stride(2);
      copy(static_cast<char*>(dense.data_ptr()) + head * width * size,
           static_cast<char*>(padded.data_ptr()) + index * size);
    }
  };
  std::memset(query.data_ptr(), 0, query.nbytes());
  for_each_head(heads.query.contiguous(), query,
                [&](char* real, char* slot) { std::memcpy(slot, real, width * size); });
  const Tensor mixed =
      cpu::with_dense_rows(at::scaled_dot_product_attention(query, heads.keys, heads.values, mask, 0, false, scale));
  Tensor out = cpu::empty({batch, count * width}, query.scalar_type());
  for_each_head(out, mixed, [&](char* real, char* slot) { std::memcpy(real, slot, width * size); });
  return out;
}

// A call for each run of KV heads that serve equally many query heads.
Tensor attend_many(const Heads& heads, const std::optional<Tensor>& mask, double scale, at::IntArrayRef served) {
  const at::IntArrayRef sizes = heads.query.sizes();
  const std::array flat{sizes[0] * sizes[2], sizes[1] * sizes[3]};
  const Tensor out = new_tensor({sizes[0], sizes[2], sizes[1], sizes[3]}, heads.query.options());
  // Without native instructions, ATen's 16-bit attention on the CPU is several times slower than its fp32 one.
  const bool widens = out.is_cpu() && !kernels::has_native_matmul(cpu::dtype_of(out));
  const at::ScalarType type = widens ? at::kFloat : out.scalar_type();
  const std::optional<Tensor> bias = mask && mask->is_floating_point() ? mask->to(type) : mask;
  for (int64_t first = 0, end = 0, head = 0; first < std::ssize(served); first = end) {
    while (end < std::ssize(served) && served[end] == served[first]) ++end;
    const int64_t count = (end - first) * served[first];
    const Tensor part = at::scaled_dot_product_attention(
        heads.query.narrow(1, head, count).to(type), heads.keys.slice(1, first, end).to(type),
        heads.values.slice(1, first, end).to(type), bias, 0, !mask && sizes[2] > 1, scale, served[first] > 1);
    if (!out.is_cpu() && count == sizes[1]) return part.transpose(1, 2).reshape(flat);
    out.narrow(2, head, count).copy_(part.transpose(1, 2));
    head += count;
  }
  return out.view(flat);
}

}  // namespace

void check_heads(const Tensor& projected, at::IntArrayRef query, const HeadLayout& layout, const HeadNorms& norms,
                 const Tensor& cos, const Tensor& sin) {
  const int64_t batch = query[0], length = query[2];
  const int64_t features = layout.heads * (layout.gated ? 2 : 1) + 2 * layout.kv_heads;
  const at::Device device = projected.device();
  TORCH_CHECK_VALUE(projected.sizes().equals({batch * length, features * layout.width}), "the projection gave ",
                    projected.sizes(), ", which does not fit heads of ", query);
  TORCH_CHECK_VALUE(cos.device() == device && sin.device() == device && cos.dim() == 3 && sin.sizes() == cos.sizes() &&
                        (cos.size(0) == 1 || cos.size(0) == batch) && cos.size(1) == length &&
                        cos.size(2) <= layout.width && cos.size(2) % 2 == 0,
                    "the heads are ", query, ", which does not fit position embeddings of ", cos.sizes());
  for (const Tensor& weight : {norms.query, norms.key}) {
    TORCH_CHECK_VALUE(
        !weight.defined() || (weight.device() == device && weight.is_contiguous() && weight.numel() == layout.width),
        "a head's norm must have ", layout.width, " weights, on ", device);
  }
}

void split_heads(const Tensor& projected, const HeadLayout& layout, const HeadNorms& norms, const Tensor& cos,
                 const Tensor& sin, const Heads& out) {
  check_heads(projected, out.query.sizes(), layout, norms, cos, sin);
  const at::ScalarType type = projected.scalar_type();
  const auto dense = [&](const Tensor& x) { return (x.scalar_type() == type ? x : x.to(type)).contiguous(); };
  AT_DISPATCH_FLOATING_TYPES_AND2(at::kBFloat16, at::kHalf, type, "split_heads",
                                  [&] { split_rows<scalar_t>(projected, layout, norms, dense(cos), dense(sin), out); });
}

Tensor attend(const Heads& heads, const std::optional<Tensor>& mask, double scale, at::IntArrayRef served) {
  const Tensor& query = heads.query;
  if (query.size(1) == 0) return new_tensor({query.size(0) * query.size(2), 0}, query.options());
  return query.is_cpu() && query.size(2) == 1 ? attend_one(heads, mask, scale, served)
                                              : attend_many(heads, mask, scale, served);
}

}  // namespace flashcomm::fast
