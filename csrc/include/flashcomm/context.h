// FlashComm1: whether one forward pass shards its activations by token, and the helpers that do so.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string>
#include <vector>

#include "flashcomm/communicator.h"

namespace flashcomm {

// All ranks of a group must use equal configs.
struct FLASHCOMM_API FC1Config {
  std::string fc1 = "auto";                    // "on" shards at any token count, "off" never
  std::optional<int64_t> fc1_min_tokens = {};  // under "auto": shard every prefill of this many tokens or more
  std::optional<int64_t> align = {};           // each rank's rows are a multiple of this: 16, or 1 on the CPU

  // The defaults, overridden by FLASHCOMM_FC1, FLASHCOMM_FC1_MIN_TOKENS and FLASHCOMM_ALIGN.
  static FC1Config from_env();
};

struct ContextOptions {
  bool is_prefill = true;  // false for a decode step
  int64_t dp_size = 1;     // the engine's data-parallel size
  int64_t cp_size = 1;     // the engine's context-parallel size
  FC1Config config = FC1Config::from_env();
  std::optional<c10::Device> device = {};  // where the activations are, if that is not the group's own kind of device
};

// How one forward pass lays out its tokens. When it is not enabled nothing is padded, and the three counts are equal.
struct FC1Context {
  Communicator group;
  bool enabled = false;
  std::string reason = {};  // why it is, or is not, enabled
  int rank = 0;
  int size = 1;
  int64_t align = 1;
  std::vector<int64_t> shape = {};  // the leading shape of a whole activation, such as {batch, length}
  int64_t num_tokens = 0;
  int64_t padded_tokens = 0;
  int64_t local_tokens = 0;  // the rows of a sharded activation, pad rows included
  int64_t pad_size = 0;
};

// Decides whether a forward pass uses FC1. `tokens` is a count or a leading shape. It talks to no other rank, so all
// must pass the same values.
FLASHCOMM_API FC1Context build_context(at::IntArrayRef tokens, const Communicator& group,
                                       const ContextOptions& options = {});

// If `ctx` is not enabled, these three return `x` itself.

// A whole activation as [padded_tokens, ...], with zero pad rows.
FLASHCOMM_API at::Tensor pad_sequence(const at::Tensor& x, const FC1Context& ctx);
// This rank's [local_tokens, ...] of a whole activation, with zero pad rows: a view, if it needs none. No data travels.
FLASHCOMM_API at::Tensor shard_sequence(const at::Tensor& x, const FC1Context& ctx);
// The whole activation, [*ctx.shape, ...], from every rank's shard.
FLASHCOMM_API at::Tensor gather_sequence(const at::Tensor& x, const FC1Context& ctx);

}  // namespace flashcomm
