#include "flashcomm/context.h"

#include <ATen/ops/constant_pad_nd.h>
#include <c10/util/accumulate.h>
#include <c10/util/safe_numerics.h>

#include "api/communicator_state.h"
#include "common/fc1_rule.h"
#include "common/rows.h"
#include "common/settings.h"
#include "flashcomm/ops.h"

namespace flashcomm {
namespace {

using at::Tensor;

constexpr int64_t kMaxTokens = int64_t{1} << 62;
constexpr int64_t kMaxAlign = int64_t{1} << 20;

void check_range(const char* name, std::optional<int64_t> value, int64_t min, int64_t max) {
  if (!value) return;
  TORCH_CHECK_VALUE(*value >= min && *value <= max, name, " is ", *value, ", but must be a whole number from ", min,
                    " to ", max);
}

// A whole activation with one row for each token.
Tensor token_rows(const Tensor& x, const FC1Context& ctx) {
  const at::IntArrayRef sizes = x.sizes();
  const auto dims = std::ssize(ctx.shape);
  if (x.dim() >= dims && sizes.slice(0, dims).equals(ctx.shape)) return x.flatten(0, dims - 1);
  if (x.dim() > 0 && sizes[0] == ctx.num_tokens) return x;
  TORCH_CHECK_VALUE(x.dim() > 2 && c10::multiply_integers(sizes.slice(0, x.dim() - 1)) == ctx.num_tokens, "x is ",
                    sizes, ", but the FC1 context is for tokens of shape ", at::IntArrayRef(ctx.shape));
  return x.flatten(0, -2);
}

// `count` rows from `start` on; those past the end of `x` are zero.
Tensor take_rows(const Tensor& x, int64_t start, int64_t count) {
  Tensor real = x.slice(0, start, start + count);
  if (real.size(0) == count) return real;
  std::vector<int64_t> padding(2 * x.dim());
  padding.back() = count - real.size(0);
  return at::constant_pad_nd(real, padding);
}

}  // namespace

FC1Config FC1Config::from_env() {
  return {.fc1 = kAutoOnOff.at(env_choice("FLASHCOMM_FC1", kAutoOnOff)),
          .fc1_min_tokens = env_integer("FLASHCOMM_FC1_MIN_TOKENS", 0, kMaxTokens),
          .align = env_integer("FLASHCOMM_ALIGN", 1, kMaxAlign)};
}

FC1Context build_context(at::IntArrayRef tokens, const Communicator& group, const ContextOptions& options) {
  TORCH_CHECK_VALUE(!tokens.empty(), "tokens must be a count or a leading shape such as {batch, length}");
  TORCH_CHECK_VALUE(std::ranges::min(tokens) >= 0, "tokens is ", tokens, ", but a count cannot be negative");
  uint64_t product = 0;
  TORCH_CHECK_VALUE(!c10::safe_multiplies_u64(tokens, &product) && product <= kMaxTokens, "tokens is ", tokens,
                    ", which is more than any tensor holds");
  TORCH_CHECK_VALUE(options.dp_size >= 1 && options.cp_size >= 1, "dp_size is ", options.dp_size, " and cp_size is ",
                    options.cp_size, ", but both must be 1 or more");
  check_range("fc1_min_tokens", options.config.fc1_min_tokens, 0, kMaxTokens);
  check_range("align", options.config.align, 1, kMaxAlign);

  const auto count = static_cast<int64_t>(product);
  CommunicatorState& state = CommunicatorState::of(group);
  const at::DeviceType device = options.device ? options.device->type() : state.default_device_type();
  const FC1Config& config = options.config;
  const Fc1Rule rule = fc1_rule(
      {group.size(), device == at::kCPU, config.fc1, config.fc1_min_tokens, options.is_prefill, options.cp_size > 1},
      [&] { return state.thresholds(device); });
  const bool enabled = rule.at(count).enabled;
  const int64_t align = config.align.value_or(rule.default_align);
  const int64_t local = enabled ? rows_per_rank(count, group.size(), align) : count;
  const int64_t padded = enabled ? local * group.size() : count;
  return {.group = group,
          .enabled = enabled,
          .reason = rule.at(count).reason,
          .rank = group.rank(),
          .size = group.size(),
          .align = align,
          .shape = tokens.vec(),
          .num_tokens = count,
          .padded_tokens = padded,
          .local_tokens = local,
          .pad_size = padded - count};
}

Tensor pad_sequence(const Tensor& x, const FC1Context& ctx) {
  return ctx.enabled ? take_rows(token_rows(x, ctx), 0, ctx.padded_tokens) : x;
}

Tensor shard_sequence(const Tensor& x, const FC1Context& ctx) {
  return ctx.enabled ? take_rows(token_rows(x, ctx), ctx.rank * ctx.local_tokens, ctx.local_tokens) : x;
}

Tensor gather_sequence(const Tensor& x, const FC1Context& ctx) {
  if (!ctx.enabled) return x;
  if (!x.defined() || x.dim() == 0 || x.size(0) != ctx.local_tokens) {
    CommunicatorState::of(ctx.group).skip("gather_sequence was not given this rank's rows");
    TORCH_CHECK_VALUE(x.defined(), "gather_sequence: x is undefined");
    TORCH_CHECK_VALUE(false, "x is ", x.sizes(), ", but under this FC1 context each rank holds ", ctx.local_tokens,
                      " rows; pass what shard_sequence or mm_reduce_scatter returned");
  }
  std::vector<int64_t> sizes = ctx.shape;
  sizes.insert(sizes.end(), x.sizes().begin() + 1, x.sizes().end());
  return all_gather(x, ctx.group, ctx.num_tokens).view(sizes);
}

}  // namespace flashcomm
