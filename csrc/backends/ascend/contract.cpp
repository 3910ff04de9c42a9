#include "backends/ascend/contract.h"

#include <algorithm>
#include <bit>
#include <cctype>
#include <charconv>

#include "backends/ascend/rules.h"
#include "common/rows.h"

namespace flashcomm::ascend {
namespace {

// Without a measurement, `auto` fuses only where engines have seen it gain: vllm-ascend above 1000 tokens, and for
// all-reduce at one token. At 16 ranks its reduce-scatter raised, whatever the documents say.
constexpr int64_t kAutoAboveTokens = 1000;
constexpr int64_t kAutoMaxRanks = 8;

int64_t measure(Measure what, const Request& request, CommMode mode) {
  const Call& call = request.call;
  const int64_t k = gathers(call.op) ? call.cols : call.shard, n = gathers(call.op) ? call.shard : call.cols;
  const int64_t rows = all_reduces(call.op) ? call.tokens : call.local_rows * request.ranks;
  switch (what) {
    case Measure::kCalls:
      return 1;
    case Measure::kIs16Bit:
      return request.type == Type::kFloat16 || request.type == Type::kBFloat16;
    case Measure::kIs16BitOrInt8:
      return request.type != Type::kOther;
    case Measure::kK:
      return k;
    case Measure::kInt8InnerSize:
      return request.type == Type::kInt8 ? std::max(k, n) : 0;
    case Measure::kMaxDimension:
      return std::max({rows, k, n});
    case Measure::kMinDimension:
      return std::min({rows, k, n});
    case Measure::kRanks:
      return request.ranks;
    case Measure::kRanksArePowerOfTwo:
      return std::has_single_bit(static_cast<uint64_t>(request.ranks));
    case Measure::kUnevenShards:
      return call.uneven_shards;
    case Measure::kPlainStrides:
      return request.plain_strides;
    case Measure::kNzWeight:
      return request.nz_weight;
    case Measure::kPaddedMebibytes:
      return ceil_div(rows * call.cols * 2, int64_t{1} << 20);
    case Measure::kToolkit:
      return request.platform.toolkit;
    case Measure::kOpsTransformer:
      return request.platform.ops_transformer;
    case Measure::kHcclBufferMb:
      return request.platform.hccl_buffer_mb;
    case Measure::kAllReduceTakesMode:
      return request.platform.all_reduce_takes_mode;
    case Measure::kAiCpuTaken:
      return request.ai_cpu_taken;
    case Measure::kChangesAllReduceMode:
      return request.all_reduce_mode.value_or(mode) != mode;
  }
  return 0;
}

const Rule* first_broken_rule(const Request& request, CommMode mode) {
  for (const Rule& rule : rules::kTable) {
    if (!(rule.chips & bit(request.platform.chip)) ||
        !(rule.collectives & bit(traits_of(request.call.op).collective)) || !(rule.modes & bit(mode))) {
      continue;
    }
    const int64_t value = measure(rule.measure, request, mode);
    if (value < rule.min || value > rule.max) return &rule;
  }
  return nullptr;
}

// The mode to try first.
CommMode preferred_mode(const Request& request) {
  const CommMode asked = request.call.comm_mode;
  const bool on_a5 = request.platform.chip == Chip::kA5;
  if (!all_reduces(request.call.op)) {
    return asked != CommMode::kAuto ? asked : on_a5 ? CommMode::kAiCpu : CommMode::kAiv;
  }
  // Naming a mode moves all-reduce to a newer ACLNN entry. Before the A5 there is only the AI CPU, the default.
  if (!on_a5) return asked == CommMode::kCcu ? asked : CommMode::kNone;
  return asked != CommMode::kAuto ? asked : request.all_reduce_mode.value_or(CommMode::kNone);
}

const char* why_auto_declines(const Request& request) {
  if (request.ranks == 1) return "one rank has nothing to send";
  if (request.ranks > kAutoMaxRanks) return "auto never fuses above 8 ranks";
  if (request.call.tokens > kAutoAboveTokens) return nullptr;
  if (!all_reduces(request.call.op)) return "auto fuses only above 1000 tokens";
  return request.call.tokens == 1 ? nullptr : "auto fuses all-reduce only at one token and above 1000";
}

}  // namespace

Chip chip_named(std::string_view soc) {
  constexpr std::string_view kA2Prefix = "Ascend910B";  // alone, it names a first-generation chip
  if (soc.starts_with(kA2Prefix) && soc != kA2Prefix) return Chip::kA2;
  if (soc.starts_with("Ascend910_93")) return Chip::kA3;
  return soc.starts_with("Ascend950") ? Chip::kA5 : Chip::kUnknown;
}

int64_t parse_version(std::string_view text) {
  const auto next_number = [&text] {
    while (!text.empty() && !std::isdigit(static_cast<unsigned char>(text.front()))) text.remove_prefix(1);
    int64_t number = 0;
    text.remove_prefix(std::from_chars(text.begin(), text.end(), number).ptr - text.begin());
    return number;
  };
  const int64_t major = next_number(), minor = next_number();
  if (major == 0) return release_candidate(8, 0, 2);
  if (text.starts_with(".T")) return release_candidate(major, minor, 0);  // a test build
  const bool is_candidate = text.starts_with(".RC") || text.starts_with(".rc");
  return is_candidate ? release_candidate(major, minor, next_number()) : version(major, minor, next_number());
}

Platform Platform::min_with(const Platform& other) const {
  return {chip == other.chip ? chip : Chip::kUnknown, std::min(toolkit, other.toolkit),
          std::min(ops_transformer, other.ops_transformer), std::min(hccl_buffer_mb, other.hccl_buffer_mb),
          all_reduce_takes_mode && other.all_reduce_takes_mode};
}

Decision decide(const Request& request) {
  CommMode mode = preferred_mode(request);
  const char* reason = "the contract allows it";
  if (const Rule* broken = first_broken_rule(request, mode)) {
    reason = broken->text;
    if (mode != CommMode::kAiv || request.platform.chip == Chip::kA5 || first_broken_rule(request, CommMode::kAiCpu)) {
      return {.route = {.reason = reason}, .refused = true};
    }
    mode = CommMode::kAiCpu;
  }
  if (request.call.fusion == Fusion::kAuto) {
    if (const char* declined = why_auto_declines(request)) return {.route = {.reason = declined}};
  }
  return {.route = {true, reason, mode}};
}

bool needs_ai_cpu(Chip chip, const Route& route) {
  return chip == Chip::kA2 && route.fused && route.comm_mode != CommMode::kAiv;
}

}  // namespace flashcomm::ascend
