// Reductions and gathers of any size through a channel of fixed size, a tile a round.
#pragma once

#include <functional>
#include <optional>

#include "comm/backends/shm/channel.h"
#include "common/rows.h"
#include "kernels/kernels.h"

namespace flashcomm::shm {

// The sum over ranks of a [tokens, cols] matrix of partial results.
struct Reduction {
  int64_t tokens = 0;
  int64_t cols = 0;
  Dtype partial = Dtype::kFloat32;
  // Writes one tile of this rank's partial results.
  std::function<void(const Tile&, kernels::Output)> produce;
  // Producing a tile is a matmul, which wants large, squarish tiles. A copy wants whole rows.
  bool compute_bound = false;
  void (*sum)(const kernels::Sum&) = nullptr;
  const void* bias = nullptr;
  kernels::Output out = {};
  // The matrix that `produce` copies from, if it does, which may be `out`. An all-reduce then sends only what other
  // ranks sum, and reads the rest in place.
  kernels::Input source = {};
  // What follows an all-reduce, if anything, and its kernel. The residual and weight must be equal on all ranks.
  std::optional<kernels::AddNorm> norm = {};
  void (*sum_and_norm)(const kernels::Sum&, const kernels::AddNorm&) = nullptr;
  // If not, each rank norms all rows, and the rounds are those of a plain all-reduce, which a peer may be making.
  bool shares_norm = true;
};

// `out` is [tokens, cols]. A small tile is summed by every rank. Of a large one each rank sums, and norms, only its own
// share, and the shares are then gathered.
void all_reduce(Channel& channel, const Reduction& job);
// `out` is [local_rows, cols]; its pad rows are zeroed.
void reduce_scatter(Channel& channel, const Reduction& job, int64_t local_rows);

// The first `total_bytes` of every rank's `share_bytes` at `share`, joined in rank order.
struct Gather {
  const std::byte* share = nullptr;
  int64_t share_bytes = 0;
  int64_t total_bytes = 0;
  int64_t step_bytes = 0;  // what a rank sends in a round; at most the channel's capacity
  // Receives `bytes` bytes of the result, which start at `offset`.
  std::function<void(int64_t offset, const std::byte* data, int64_t bytes)> consume;
};

void all_gather(Channel& channel, const Gather& job);

// What a rank sends in a round when it only copies.
int64_t copy_step(const Channel& channel);

}  // namespace flashcomm::shm
