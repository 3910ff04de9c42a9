#include "decoder/kv_cache.h"

#include <ATen/EmptyTensor.h>
#include <c10/core/CPUAllocator.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>

namespace flashcomm::decoder {
namespace {

// In positions: the least room to grow into, a window's room for drafted tokens, and how far it slides between moves.
constexpr int64_t kLeastSpare = 256, kWindowSpare = 64, kRunway = 256;

struct Pages {
  char* first;
  size_t bytes;
};

int64_t page_bytes() {
  static const int64_t bytes = sysconf(_SC_PAGESIZE);
  return bytes;
}

void unmap(void* context) {
  const std::unique_ptr<Pages> pages(static_cast<Pages*>(context));
  munmap(pages->first, pages->bytes);
}

at::DataPtr pointer_to(Pages* pages) {
  return {pages->first, pages, &unmap, at::kCPU};
}

// Its pages are zeros, as they must be: saving a view saves its whole buffer.
at::Storage map_storage(int64_t least_bytes) {
  const size_t bytes = (least_bytes / page_bytes() + 2) * page_bytes();
  void* first = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  TORCH_CHECK_WITH(OutOfMemoryError, first != MAP_FAILED, "there is no memory for ", bytes, " bytes of the cache");
  madvise(first, bytes, MADV_NOHUGEPAGE);  // a huge page would fill the room that is not yet used
  return {at::Storage::use_byte_size_t(), bytes, pointer_to(new Pages{static_cast<char*>(first), bytes}),
          c10::GetCPUAllocator(), /*resizable=*/true};
}

void set_positions(const at::Tensor& view, int64_t offset, int64_t length) {
  const std::array sizes{view.size(0), view.size(1), length, view.size(3)};
  const std::array strides{view.stride(0), view.stride(1), view.stride(2), view.stride(3)};
  view.unsafeGetTensorImpl()->set_sizes_and_strides(at::IntArrayRef(sizes), at::IntArrayRef(strides), offset);
}

// Gives up the pages in front of a view for as many behind its buffer, if that is ours.
bool turn_ring(const at::Tensor& past) {
  at::DataPtr& pointer = past.storage().mutable_data_ptr();
  const int64_t behind = past.storage_offset() * past.element_size() / page_bytes() * page_bytes();
  auto* pages = pointer.cast_context<Pages>(&unmap);
  if (pages == nullptr) return false;
  void* first = mremap(pages->first + behind, pages->bytes - behind, pages->bytes, MREMAP_MAYMOVE);
  if (first == MAP_FAILED) return false;
  munmap(std::exchange(pages->first, static_cast<char*>(first)), behind);
  pointer = pointer_to(static_cast<Pages*>(pointer.release_context()));
  set_positions(past, past.storage_offset() - behind / past.element_size(), past.size(2));
  return true;
}

}  // namespace

bool make_room(const at::Tensor& past, int64_t tokens) {
  const int64_t head = past.stride(1), width = past.size(3), wanted = (past.size(2) + tokens) * width;
  if (!past.storage().resizable() || !past.strides().equals({past.size(1) * head, head, width, 1}) || wanted > head) {
    return false;
  }
  const auto fits = [&] {
    const int64_t end = past.storage_offset() + (past.size(0) * past.size(1) - 1) * head + wanted;
    return end * past.element_size() <= static_cast<int64_t>(past.storage().nbytes());
  };
  return fits() || (turn_ring(past) && fits());
}

at::Tensor with_room(const at::Tensor& past, int64_t tokens, int64_t window) {
  const int64_t length = past.size(2) + tokens, width = past.size(3), heads = past.size(1);
  int64_t capacity = length + std::max(kLeastSpare, length);
  if (window > 0) capacity = std::min(capacity, std::max(length, window) + kWindowSpare);
  const int64_t positions = past.size(0) * heads * capacity + (window > 0 ? kRunway : 0);
  at::Tensor copy(at::detail::empty_cpu({0}, past.scalar_type()));
  copy.set_(map_storage(positions * width * past.element_size()), 0, past.sizes(),
            {heads * capacity * width, capacity * width, width, 1});
  return copy.copy_(past.detach());
}

void advance(const at::Tensor& past, int64_t tokens, int64_t keep) {
  const int64_t length = past.size(2) + tokens, kept = keep > 0 ? std::min(keep, length) : length;
  set_positions(past, past.storage_offset() + (length - kept) * past.size(3), kept);
}

}  // namespace flashcomm::decoder
