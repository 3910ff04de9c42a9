#include "decoder/masks.h"

#include <ATen/Dispatch.h>

#include <algorithm>
#include <cstring>
#include <limits>

namespace flashcomm::decoder {
namespace {

kernels::KeySpan span_of(const bool* row, int64_t keys) {
  const auto* first = static_cast<const bool*>(std::memchr(row, 1, keys));
  if (first == nullptr) return {};
  const bool* end = static_cast<const bool*>(memrchr(row, 1, keys)) + 1;
  return {static_cast<int32_t>(first - row), static_cast<int32_t>(end - row),
          std::memchr(first, 0, end - first) != nullptr};
}

// An added mask hides a key by the lowest value of its type. If it hides them all, they all count alike.
template <typename T>
kernels::KeySpan span_of(const T* row, int64_t keys) {
  const auto is_hidden = [&](int64_t key) { return row[key] <= std::numeric_limits<T>::lowest(); };
  int32_t first = 0, end = static_cast<int32_t>(keys);
  while (first < end && is_hidden(first)) ++first;
  if (first == end) return {0, end, true};
  while (is_hidden(end - 1)) --end;
  return {first, end, std::any_of(row + first, row + end, [](T added) { return static_cast<float>(added) != 0; })};
}

template <typename T>
void read_spans(const at::Tensor& mask, const Positions& all, std::vector<kernels::KeySpan>& spans) {
  for (int64_t row = 0; row < all.rows(); ++row) {
    const int64_t sequence = row / all.end % mask.size(0), query = row % all.end % mask.size(2);
    spans.push_back(
        span_of(mask.const_data_ptr<T>() + sequence * mask.stride(0) + query * mask.stride(2), mask.size(3)));
  }
}

}  // namespace

void Masks::begin_pass(const Positions& all) {
  all_ = all;
  read_.clear();
  spans_.clear();
  allowed_.clear();
}

const kernels::KeySpan* Masks::spans(const at::Tensor& mask, int64_t keys) {
  const void* identity = mask.unsafeGetTensorImpl();
  for (const Read& read : read_) {
    if (read.mask == identity && read.keys == keys) return spans_.data() + read.first_span;
  }
  const size_t first = spans_.size();
  if (!mask.defined()) {
    for (int64_t row = 0; row < all_.rows(); ++row) {
      spans_.push_back({0, static_cast<int32_t>(all_.end == 1 ? keys : std::min(keys, row % all_.end + 1))});
    }
  } else if (mask.scalar_type() == at::kBool) {
    read_spans<bool>(mask, all_, spans_);
  } else {
    AT_DISPATCH_FLOATING_TYPES_AND2(at::kBFloat16, at::kHalf, mask.scalar_type(), "the attention mask",
                                    [&] { read_spans<scalar_t>(mask, all_, spans_); });
  }
  read_.push_back({identity, keys, first});
  return spans_.data() + first;
}

bool Masks::allows_parts(const at::Tensor& mask, int64_t parts) {
  if (!mask.defined()) return true;
  const void* identity = mask.unsafeGetTensorImpl();
  for (const auto& [known, allowed] : allowed_) {
    if (known == identity) return allowed;
  }
  const int64_t length = all_.end, past = mask.size(3) - length;
  bool allowed = mask.size(2) == length && past >= 0;
  for (int64_t part = 0; allowed && part + 1 < parts; ++part) {
    const int64_t end = part_start(part + 1, parts, length);
    const at::Tensor later = mask.slice(2, part_start(part, parts, length), end).slice(3, past + end);
    allowed = mask.scalar_type() == at::kBool && !later.any().item<bool>();
  }
  allowed_.emplace_back(identity, allowed);
  return allowed;
}

}  // namespace flashcomm::decoder
