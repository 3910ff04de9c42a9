#include "comm/backends/ascend/contract.h"

#include <algorithm>
#include <bit>
#include <cctype>
#include <charconv>

#include "comm/backends/ascend/rules.h"
#include "common/rows.h"

namespace flashcomm::ascend {
namespace {

// Without a tuned profile, `auto` fuses only where vllm-ascend 0.35.0rc1 does. The bounds on tokens are those of its
// models/minimax_m3/minimax_m3.py, and the one on ranks is from its ops/mmrs.py.
constexpr int64_t kAutoMaxRanks = 8;
constexpr int64_t kAutoScatterMinTokens = 256, kAutoScatterMaxTokens = 16383;
constexpr int64_t kAutoGatherMinRows = 1024, kAutoInt8GatherMinRows = 512, kAutoGatherMaxTokens = 32768;

// Of a weight's stored rows (ops-transformer's matmul_reduce_scatter_v2_aiv_mode_tiling.cpp).
constexpr int64_t kAivRowBytes = 512;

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
    case Measure::kOpsTransformerUnlessAsked:
      return call.comm_mode == mode ? rules::kNoMax : request.platform.ops_transformer;
    case Measure::kLinks:
      return static_cast<int64_t>(request.platform.links);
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

// Before the A5, torch_npu documents the sharded ops' ai_cpu for training only, so it is never a substitute for aiv.
CommMode mode_for(const Request& request) {
  const CommMode asked = request.call.comm_mode;
  const Platform& platform = request.platform;
  if (platform.chip != Chip::kA5) {
    if (!all_reduces(request.call.op)) return asked == CommMode::kAuto ? CommMode::kAiv : asked;
    // Naming a mode moves all-reduce to a newer ACLNN entry, and here there is only the AI CPU, the default.
    return asked == CommMode::kAuto || asked == CommMode::kAiCpu ? CommMode::kNone : asked;
  }
  if (asked != CommMode::kAuto) return asked;
  // As vllm-ascend's device/device_op.py chooses.
  if (!all_reduces(request.call.op)) return platform.ccu_scheduling ? CommMode::kCcu : CommMode::kAiCpu;
  return request.all_reduce_mode.value_or(platform.ccu_scheduling ? CommMode::kCcu : CommMode::kNone);
}

const char* why_auto_declines(const Request& request, CommMode mode) {
  const Call& call = request.call;
  const Platform& platform = request.platform;
  if (request.ranks == 1) return "one rank has nothing to send";
  if (all_reduces(call.op)) {
    return "auto never fuses all-reduce: the vendor advises against it in decode (npu_mm_all_reduce_base), and "
           "vllm-ascend has dropped it";
  }
  if (request.ranks > kAutoMaxRanks) return "auto never fuses above 8 ranks";
  if (mode == CommMode::kAiCpu && call.comm_mode == CommMode::kAuto) {
    return "auto leaves the AI CPU alone, as another fused op may own it (vllm-ascend's ops/mmrs.py)";
  }
  if (platform.links == Links::kNetwork) return "auto never fuses across hosts";
  if (platform.chip == Chip::kA2 && platform.links != Links::kHccsMesh) {
    return "auto cannot tell whether HCCS joins all the devices";
  }
  const bool is_int8 = request.type == Type::kInt8;
  if (request.nz_weight && !is_int8) return "auto fuses an NZ weight only in int8";
  if (scatters(call.op)) {
    const bool gains = call.tokens >= kAutoScatterMinTokens && call.tokens <= kAutoScatterMaxTokens;
    return gains ? nullptr : "auto fuses reduce-scatter from 256 to 16383 tokens";
  }
  const bool gains =
      call.local_rows >= (is_int8 ? kAutoInt8GatherMinRows : kAutoGatherMinRows) && call.tokens <= kAutoGatherMaxTokens;
  return gains ? nullptr : "auto fuses all-gather from 1024 rows a rank, or 512 in int8, to 32768 tokens";
}

bool copies_weight(const Request& request, CommMode mode) {
  const Call& call = request.call;
  if (mode != CommMode::kAiv || !scatters(call.op) || request.nz_weight) return false;
  const int64_t row = request.transposed_weight ? call.shard : call.cols;
  return row * (request.type == Type::kInt8 ? 1 : 2) % kAivRowBytes != 0;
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

Links worst_link(std::span<const Location> ranks, size_t rank, const std::function<Links(int32_t device)>& link_to) {
  const Location& mine = ranks[rank];
  if (std::ranges::any_of(ranks, [&](const Location& other) { return other.host != mine.host; }))
    return Links::kNetwork;
  for (const Location& other : ranks) {
    // Containers number their own devices from 0, so an index that occurs twice shows that the views differ.
    if (other.view != mine.view || std::ranges::count(ranks, other.device, &Location::device) > 1) {
      return Links::kUnknownInOneHost;
    }
  }
  Links worst = Links::kHccsMesh;
  for (const Location& other : ranks) {
    if (other.device != mine.device) worst = std::min(worst, link_to(other.device));
  }
  return worst;
}

Platform Platform::min_with(const Platform& other) const {
  return {.chip = chip == other.chip ? chip : Chip::kUnknown,
          .toolkit = std::min(toolkit, other.toolkit),
          .ops_transformer = std::min(ops_transformer, other.ops_transformer),
          .hccl_buffer_mb = std::min(hccl_buffer_mb, other.hccl_buffer_mb),
          .all_reduce_takes_mode = all_reduce_takes_mode && other.all_reduce_takes_mode,
          .ccu_scheduling = ccu_scheduling && other.ccu_scheduling,
          .links = std::min(links, other.links)};
}

Decision decide(const Request& request) {
  const CommMode mode = mode_for(request);
  if (const Rule* broken = first_broken_rule(request, mode))
    return {.route = {.reason = broken->text}, .refused = true};
  if (request.call.fusion == Fusion::kAuto) {
    if (const char* declined = why_auto_declines(request, mode)) return {.route = {.reason = declined}};
  }
  const char* reason =
      copies_weight(request, mode)
          ? "the contract allows it, but aiv copies w at each call, as its rows are no multiple of 512 bytes"
          : "the contract allows it";
  return {.route = {true, reason, mode}};
}

bool may_fuse(Request request) {
  constexpr int64_t kShardThatEveryRuleTakes = 256;
  if (request.call.all_shards == 0) request.call.shard = kShardThatEveryRuleTakes;
  request.nz_weight = false;
  request.plain_strides = true;
  return decide(request).route.fused;
}

bool needs_ai_cpu(Chip chip, const Route& route) {
  return chip == Chip::kA2 && route.fused && route.comm_mode != CommMode::kAiv;
}

}  // namespace flashcomm::ascend
