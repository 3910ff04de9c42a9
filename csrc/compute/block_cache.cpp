#include "compute/block_cache.h"

#include <c10/core/CPUAllocator.h>
#include <malloc.h>
#include <pthread.h>

#include <algorithm>
#include <deque>
#include <mutex>

namespace flashcomm::cpu {
namespace {

constexpr size_t kMinBytes = size_t{128} << 10;  // from here on malloc may map and unmap
constexpr size_t kMaxBytes = size_t{256} << 20;
constexpr size_t kMaxBlocks = 16;

struct Block {
  c10::DataPtr memory;
  size_t bytes;
};

std::mutex mutex;
// Oldest first. Never destroyed, because tensors may outlive static objects.
auto& spare = *new std::deque<std::unique_ptr<Block>>();

void give_back(void* context) {
  std::unique_ptr<Block> block(static_cast<Block*>(context));
  const std::scoped_lock lock(mutex);
  spare.push_back(std::move(block));
  size_t total = 0;
  for (const auto& kept : spare) total += kept->bytes;
  for (; total > kMaxBytes || spare.size() > kMaxBlocks; spare.pop_front()) total -= spare.front()->bytes;
}

// The most recently used block that fits with little waste, or null.
std::unique_ptr<Block> take(size_t bytes) {
  const std::scoped_lock lock(mutex);
  const auto found = std::find_if(spare.rbegin(), spare.rend(), [&](const auto& block) {
    return block->bytes >= bytes && block->bytes <= bytes + bytes / 8;
  });
  if (found == spare.rend()) return nullptr;
  std::unique_ptr<Block> block = std::move(*found);
  spare.erase(std::next(found).base());
  return block;
}

class BlockCache final : public c10::Allocator {
 public:
  BlockCache() {
    const auto unlock = [] { mutex.unlock(); };
    pthread_atfork([] { mutex.lock(); }, unlock, unlock);
  }

  c10::DataPtr allocate(size_t bytes) override {
    if (bytes < kMinBytes || bytes > kMaxBytes) return c10::GetCPUAllocator()->allocate(bytes);
    std::unique_ptr<Block> block = take(bytes);
    if (!block) block = std::make_unique<Block>(Block{c10::GetCPUAllocator()->allocate(bytes), bytes});
    void* data = block->memory.get();
    return {data, block.release(), give_back, c10::DeviceType::CPU};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
};

}  // namespace

c10::Allocator* block_cache() {
  static auto* cache = new BlockCache();
  return cache;
}

void release_spare_blocks() {
  const std::scoped_lock lock(mutex);
  spare.clear();
#ifdef __GLIBC__
  malloc_trim(0);  // it would otherwise keep most of them
#endif
}

}  // namespace flashcomm::cpu
