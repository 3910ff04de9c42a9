#pragma once

#include <c10/core/Allocator.h>

namespace flashcomm::cpu {

// An allocator that keeps a few large blocks for reuse, 256 MiB at most. malloc hands such blocks back to the kernel,
// and faulting their pages in again costs several times as much as the sum that fills them.
c10::Allocator* block_cache();

// Frees the blocks that it holds.
void release_spare_blocks();

}  // namespace flashcomm::cpu
