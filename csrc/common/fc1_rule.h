// When a forward pass uses FC1. The rule is given for all token counts at once, so that a traced program need only
// compare its count with a few constants.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "common/tuning.h"

namespace flashcomm {

// All that the rule depends on, but for the token count and what is known of the group.
struct Fc1Pass {
  int64_t group_size = 1;
  bool is_on_cpu = true;
  std::string fc1 = "auto";
  std::optional<int64_t> min_tokens = {};
  bool is_prefill = true;
  bool is_context_parallel = false;
};

// The decision from `first` tokens up to the next range.
struct Fc1Range {
  int64_t first = 0;
  bool enabled = false;
  std::string reason = {};
};

struct Fc1Rule {
  int64_t default_align = 1;
  std::vector<Fc1Range> ranges = {};  // in order, from 0 tokens

  const Fc1Range& at(int64_t tokens) const;
};

// `thresholds` is called only if the settings leave the decision open.
Fc1Rule fc1_rule(const Fc1Pass& pass, const std::function<Thresholds()>& thresholds);

// Where "auto" starts FC1 without a profile.
int64_t default_fc1_min_tokens(bool is_on_cpu);

}  // namespace flashcomm
