#include "common/fc1_rule.h"

#include <algorithm>

#include "common/settings.h"

namespace flashcomm {
namespace {

using Ranges = std::vector<Fc1Range>;

constexpr int64_t kCpuMinTokens = 256;
// xLLM's gate on Ascend (flash_comm1_context.cpp at 3906f5a91). No other accelerator has been measured.
constexpr int64_t kDeviceMinTokens = 8192;
constexpr int64_t kDeviceAlign = 16;

Ranges never(const char* reason) {
  return {{0, false, reason}};
}

Ranges from_threshold(int64_t threshold, const std::string& source) {
  const std::string count = std::to_string(threshold);
  return {{0, false, "the prefill has fewer than " + count + " tokens (" + source + ")"},
          {threshold, true, "the prefill has " + count + " tokens or more (" + source + ")"}};
}

// `tuned` up to `reach` tokens, and `beyond` for more.
Ranges joined(Ranges tuned, int64_t reach, const Ranges& beyond) {
  if (reach == Thresholds::kNever) return tuned;
  std::erase_if(tuned, [&](const Fc1Range& range) { return range.first > reach; });
  for (const Fc1Range& range : beyond) {
    const int64_t first = std::max(range.first, reach + 1);
    if (tuned.back().first == first) tuned.pop_back();
    tuned.push_back({first, range.enabled, range.reason});
  }
  return tuned;
}

Ranges ranges_of(const Fc1Pass& pass, const std::function<Thresholds()>& thresholds) {
  if (const std::string fc1 = kAutoOnOff.at(parse_choice("fc1", pass.fc1, kAutoOnOff)); fc1 != "auto") {
    return {{0, fc1 == "on", "fc1 is " + fc1}};
  }
  if (!pass.is_prefill) return never("auto never shards a decode step");
  if (pass.group_size == 1) return never("one rank has nothing to shard");
  if (pass.min_tokens) return from_threshold(*pass.min_tokens, "fc1_min_tokens");
  if (pass.is_context_parallel) return never("auto leaves FC1 off under context parallelism");
  const Thresholds known = thresholds();
  Ranges untuned = known.crosses_links ? from_threshold(default_fc1_min_tokens(pass.is_on_cpu), "the default")
                                       : never("it gains nothing where the ranks share memory");
  if (known.fc1 == Thresholds::kUntuned) return untuned;
  return joined(known.fc1 == Thresholds::kNever ? never("the tuned profile found no length at which FC1 gains")
                                                : from_threshold(known.fc1, "the tuned profile"),
                known.reach, untuned);
}

}  // namespace

const Fc1Range& Fc1Rule::at(int64_t tokens) const {
  return *std::prev(std::ranges::upper_bound(ranges, tokens, {}, &Fc1Range::first));
}

Fc1Rule fc1_rule(const Fc1Pass& pass, const std::function<Thresholds()>& thresholds) {
  return {pass.is_on_cpu ? 1 : kDeviceAlign, ranges_of(pass, thresholds)};
}

int64_t default_fc1_min_tokens(bool is_on_cpu) {
  return is_on_cpu ? kCpuMinTokens : kDeviceMinTokens;
}

}  // namespace flashcomm
