#include "decoder/kv_cache.h"

#include <ATen/EmptyTensor.h>

#include <array>
#include <cstring>

namespace flashcomm::decoder {
namespace {

constexpr int64_t kLeastSpare = 64, kSpareOneIn = 32;

void set_positions(const at::Tensor& view, int64_t offset, int64_t length) {
  const std::array sizes{view.size(0), view.size(1), length, view.size(3)};
  const std::array strides{view.stride(0), view.stride(1), view.stride(2), view.stride(3)};
  view.unsafeGetTensorImpl()->set_sizes_and_strides(at::IntArrayRef(sizes), at::IntArrayRef(strides), offset);
}

}  // namespace

bool has_room(const at::Tensor& past, int64_t tokens) {
  const int64_t head = past.stride(1), width = past.size(3), all = past.size(0) * past.size(1) * head;
  return past.storage().resizable() && past.strides().equals({past.size(1) * head, head, width, 1}) &&
         static_cast<int64_t>(past.storage().nbytes()) >= all * past.element_size() &&
         past.storage_offset() + (past.size(2) + tokens) * width <= head;
}

at::Tensor with_room(const at::Tensor& past, int64_t tokens) {
  const int64_t length = past.size(2) + tokens, capacity = length + std::max(kLeastSpare, length / kSpareOneIn);
  at::Tensor copy(at::detail::empty_cpu({past.size(0), past.size(1), capacity, past.size(3)}, past.scalar_type()));
  // Saving a view saves its whole buffer, which must not hold what the memory held before.
  const int64_t row = past.size(3) * past.element_size();
  for (int64_t head = 0; head < past.size(0) * past.size(1); ++head) {
    auto* spare = static_cast<char*>(copy.mutable_data_ptr()) + (head * capacity + past.size(2)) * row;
    std::memset(spare, 0, (capacity - past.size(2)) * row);
  }
  set_positions(copy, 0, past.size(2));
  return copy.copy_(past.detach());
}

void advance(const at::Tensor& past, int64_t tokens, int64_t keep) {
  const int64_t length = past.size(2) + tokens, kept = keep > 0 ? std::min(keep, length) : length;
  set_positions(past, past.storage_offset() + (length - kept) * past.size(3), kept);
}

}  // namespace flashcomm::decoder
