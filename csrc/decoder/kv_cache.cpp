#include "decoder/kv_cache.h"

#include <c10/core/CPUAllocator.h>

#include <array>
#include <atomic>
#include <cstring>

namespace flashcomm::fast {
namespace {

// The spare positions of a new buffer: an eighth of its length, and at least this many.
constexpr int64_t kLeastSpare = 64;

// The owner of a [batch, heads, capacity, width] buffer.
struct Buffer {
  c10::DataPtr memory;
  int64_t capacity = 0;
  std::atomic<int64_t> length = 0;  // of the longest view that has been handed out
};

void delete_buffer(void* buffer) {
  delete static_cast<Buffer*>(buffer);
}

at::Tensor view_of(c10::Storage storage, const at::Tensor& like, int64_t length, int64_t capacity) {
  const int64_t heads = like.size(1), width = like.size(3);
  at::Tensor view = at::detail::make_tensor<c10::TensorImpl>(std::move(storage),
                                                             c10::DispatchKeySet(c10::DispatchKey::CPU), like.dtype());
  const std::array sizes{like.size(0), heads, length, width};
  const std::array strides{heads * capacity * width, capacity * width, width, int64_t{1}};
  view.unsafeGetTensorImpl()->set_sizes_and_strides(at::IntArrayRef(sizes), at::IntArrayRef(strides));
  return view;
}

// The buffer under `past`, if it is one of ours and the next `tokens` positions are free.
Buffer* buffer_with_room(const at::Tensor& past, int64_t tokens) {
  auto* buffer = past.storage().data_ptr().cast_context<Buffer>(delete_buffer);
  if (buffer == nullptr || past.storage_offset() != 0) return nullptr;
  const int64_t length = past.size(2), width = past.size(3), head = buffer->capacity * width;
  const bool is_whole = past.strides().equals({past.size(1) * head, head, width, 1}) && buffer->length == length;
  return is_whole && length + tokens <= buffer->capacity ? buffer : nullptr;
}

}  // namespace

bool has_room(const at::Tensor& past, int64_t tokens) {
  return buffer_with_room(past, tokens) != nullptr;
}

at::Tensor extend_cache(const at::Tensor& past, int64_t tokens) {
  int64_t held = past.size(2);
  const int64_t length = held + tokens;
  if (Buffer* room = buffer_with_room(past, tokens);
      room != nullptr && room->length.compare_exchange_strong(held, length)) {
    return view_of(past.storage(), past, length, room->capacity);
  }

  const int64_t capacity = length + std::max(kLeastSpare, length / 8), heads = past.size(0) * past.size(1);
  const size_t row = past.size(3) * past.element_size(), bytes = heads * capacity * row;
  auto buffer = std::make_unique<Buffer>();
  buffer->memory = c10::GetCPUAllocator()->allocate(bytes);
  buffer->capacity = capacity;
  buffer->length = length;
  auto* data = static_cast<char*>(buffer->memory.get());
  // Saving a view saves its whole buffer, which must not hold what the memory held before.
  for (int64_t head = 0; head < heads; ++head) {
    std::memset(data + (head * capacity + length) * row, 0, (capacity - length) * row);
  }
  c10::DataPtr owner(data, buffer.release(), delete_buffer, c10::DeviceType::CPU);
  at::Tensor longer = view_of({c10::Storage::use_byte_size_t(), bytes, std::move(owner)}, past, length, capacity);
  longer.narrow(2, 0, past.size(2)).copy_(past);
  return longer;
}

}  // namespace flashcomm::fast
