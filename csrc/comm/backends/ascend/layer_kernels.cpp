// The limits on sizes are those of each op's page in op-plugin, under docs/zh/custom_APIs/torch_npu/.
#include "comm/backends/ascend/layer_kernels.h"

#include "comm/backends/ascend/torch_npu.h"
#include "compute/halves.h"
#include "compute/local_mm.h"

namespace flashcomm::ascend {
namespace {

using namespace table;

constexpr int64_t kMaxNormDims = 8;
constexpr int64_t kMaxRotaryWidth = 894, kMaxRotaryBatch = 999, kMaxRotaryHeads = 999;
constexpr int64_t kMaxGroups = 1024, kMaxGroupedRowLength = 65535, kMaxExperts = 10240, kMaxTopK = 512;

// The numbers by which the routing and the grouped matmul name their options.
constexpr int64_t kRunningSums = 0, kCounts = 1;
constexpr int64_t kDoNotQuantize = -1;  // which is not the default before torch_npu 2.10
constexpr int64_t kGroupRows = 0, kOneResult = 2;

c10::IValue if_defined(const at::Tensor& tensor) {
  return tensor.defined() ? tensor : c10::IValue();
}

at::Tensor first_result(const std::vector<c10::IValue>& results) {
  return results.front().toTensor();
}

bool can_quantize_in_norm(const at::Tensor& x, const InputRange& range) {
  return range.defined() ? serves<kNormToStatic>(x) : serves<kNormToDynamic>(x);
}

Normed add_norm_and_quantize(const at::Tensor& x, const Norm& norm, const NormOptions& options) {
  // Rounding this sum to 16 bits costs far less than the quantisation does.
  const at::Tensor gamma = norm.offset == 0 ? norm.weight : norm.weight.add(norm.offset);
  if (!options.range.defined()) {
    const auto results = call(kNormToDynamic.op, {{"x1", x},
                                                  {"x2", norm.residual},
                                                  {"gamma", gamma},
                                                  {"beta", if_defined(options.bias)},
                                                  {"epsilon", norm.eps},
                                                  {"output_mask", c10::List<bool>{true, false}}});
    return {.values = results[0].toTensor(), .scale = results[3].toTensor(), .residual = results[2].toTensor()};
  }
  const auto for_each_column = [&](const at::Tensor& one, at::ScalarType beside_fp16) {
    return one.to(x.scalar_type() == at::kHalf ? beside_fp16 : at::kBFloat16).expand(gamma.sizes());
  };
  const auto results = call(kNormToStatic.op, {{"x1", x},
                                               {"x2", norm.residual},
                                               {"gamma", gamma},
                                               {"scales1", for_each_column(options.range.scale, at::kFloat)},
                                               {"zero_points1", for_each_column(options.range.offset, at::kInt)},
                                               {"beta", if_defined(options.bias)},
                                               {"epsilon", norm.eps}});
  return {
      .values = results[0].toTensor(), .scale = x.new_ones({x.size(0)}, at::kFloat), .residual = results[2].toTensor()};
}

// A row for each choice of each token. Those of this rank's experts come first, sorted by expert.
struct Sorted {
  at::Tensor x;
  at::Tensor x_scale;
  at::Tensor positions;  // of each choice among the rows, or -1 if it fell to another rank
  at::Tensor counts;     // of each expert's rows
};

// The experts of this rank, among all those that a token may choose.
struct Held {
  int64_t first, count, total;
};

Sorted sort_by_expert(const Held& experts, const Routed& tokens) {
  const bool quantized = tokens.x_scale.defined();
  // Before CANN 8.5, torch_npu may send exactly 128 experts to an older kernel, which drops the scales.
  const int64_t total = quantized && experts.total == 128 ? experts.total + 1 : experts.total;
  const auto results =
      call(kRouting.op, {{"x", tokens.x.contiguous()},
                         {"expert_idx", tokens.choices.to(at::kInt).contiguous()},
                         {"scale", if_defined(tokens.x_scale)},
                         {"active_num", tokens.choices.numel()},
                         {"expert_num", total},
                         {"expert_tokens_num_type", kCounts},
                         {"expert_tokens_num_flag", true},
                         {"quant_mode", kDoNotQuantize},
                         {"active_expert_range", std::vector{experts.first, experts.first + experts.count}}});
  return {results[0].toTensor(), quantized ? results[3].toTensor() : at::Tensor(), results[1].toTensor(),
          results[2].toTensor()};
}

// Each expert's rows times its [out, in] weight. The rows past the last expert's are left undefined.
at::Tensor multiply_sorted(const at::Tensor& x, const at::Tensor& x_scale, const at::Tensor& weights,
                           const at::Tensor& scales, const at::Tensor& counts, at::ScalarType type,
                           const at::Tensor& sum_bias = {}) {
  const auto list_of = [](const at::Tensor& one) { return one.defined() ? std::vector{one} : c10::IValue(); };
  const bool rounds_scales = scales.defined() && type == at::kBFloat16;  // as a bf16 result requires
  // A list of counts must have two or more. A lone count is its own running sum.
  const auto results = call(kGroupedMatmul.op, {{"x", list_of(x)},
                                                {"weight", list_of(weights.transpose(1, 2))},
                                                {"bias", list_of(sum_bias)},
                                                {"scale", list_of(rounds_scales ? scales.to(type) : scales)},
                                                {"per_token_scale", list_of(x_scale)},
                                                {"group_list", counts},
                                                {"group_list_type", counts.numel() > 1 ? kCounts : kRunningSums},
                                                {"group_type", kGroupRows},
                                                {"split_item", kOneResult},
                                                {"output_dtype", type}});
  return results.front().toTensorList().get(0);
}

// For each token, the weighted sum of its rows.
at::Tensor combine(const at::Tensor& rows, at::Tensor positions, at::Tensor weights, bool has_every_expert) {
  weights = weights.to(rows.scalar_type());
  if (!has_every_expert) {
    // An A5 skips a position of -1. The others skip a weight of zero, and take no negative position.
    weights = weights.masked_fill(positions.lt(0).view(weights.sizes()), 0);
    if (chip_of(rows) != Chip::kA5) positions = positions.clamp_min(0);
  }
  return first_result(
      call(kUnpermute.op, {{"permuted_tokens", rows}, {"sorted_indices", positions}, {"probs", weights}}));
}

bool takes_experts(const Held& experts, const Routed& tokens, at::ScalarType type) {
  const at::Tensor& x = tokens.x;
  return serves<kRouting>(x, type) && serves<kGroupedMatmul>(x, type) && serves<kUnpermute>(x, type) &&
         (is_16_bit(type) || x.scalar_type() == at::kFloat) && experts.count <= kMaxGroups &&
         experts.first + experts.count <= experts.total && experts.total <= kMaxExperts &&
         tokens.choices.size(1) <= kMaxTopK;
}

bool takes_weights(const at::Tensor& stacked) {
  return stacked.is_contiguous() && stacked.size(2) <= kMaxGroupedRowLength;
}

}  // namespace

std::optional<at::Tensor> quantize_statically(const at::Tensor& x, const InputRange& range) {
  if (!serves<kQuantize>(x)) return {};
  // The op's page takes no fp16 scale, and its kernel's page only a scale of x's type. The kernel also wants a bf16
  // zero point beside a bf16 scale.
  const at::ScalarType type = x.scalar_type() == at::kHalf ? at::kFloat : x.scalar_type();
  return first_result(call(kQuantize.op, {{"input", x.to(type)},
                                          {"scales", range.scale.to(type)},
                                          {"zero_points", range.offset.to(type == at::kBFloat16 ? type : at::kInt)},
                                          {"dtype", at::kQInt8}}));
}

std::optional<Normed> fused_norm(const at::Tensor& x, const Norm& norm, const NormOptions& options) {
  if (x.dim() > kMaxNormDims || norm.weight.scalar_type() != x.scalar_type()) return {};
  const bool adds = norm.residual.defined();
  if (adds && options.quantize && can_quantize_in_norm(x, options.range))
    return add_norm_and_quantize(x, norm, options);
  if (adds && norm.offset == 0 && serves<kAddRmsNorm>(x)) {
    const auto results =
        call(kAddRmsNorm.op, {{"x1", x}, {"x2", norm.residual}, {"gamma", norm.weight}, {"epsilon", norm.eps}});
    return Normed{.values = results[0].toTensor(), .residual = results[2].toTensor()};
  }
  const bool is_served = norm.offset == 0 ? serves<kRmsNorm>(x) : norm.offset == 1 && serves<kGemmaRmsNorm>(x);
  if (x.dim() < 2 || !is_served) return {};
  // No op both adds and offsets its weight, and 1 + weight would lose most of the weight's bits in 16.
  const at::Tensor residual = adds ? x.add(norm.residual) : x;
  const char* op = norm.offset == 0 ? kRmsNorm.op : kGemmaRmsNorm.op;
  const auto results = call(op, {{"input", residual}, {"gamma", norm.weight}, {"epsilon", norm.eps}});
  return Normed{.values = first_result(results), .residual = residual};
}

std::optional<at::Tensor> fused_rotate(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin) {
  if (!serves<kRotary>(x) || x.size(0) > kMaxRotaryBatch || x.size(2) > kMaxRotaryHeads ||
      x.size(3) > kMaxRotaryWidth) {
    return {};
  }
  return first_result(call(kRotary.op, {{"input", x}, {"r1", cos}, {"r2", sin}}));
}

std::optional<at::Tensor> fused_swiglu(const at::Tensor& x) {
  if (!serves<kSwiGlu>(x)) return {};
  return first_result(call(kSwiGlu.op, {{"input", x}}));
}

std::optional<at::Tensor> grouped_experts(const Experts& experts, const Routed& tokens, at::ScalarType type) {
  const Held held{experts.first, experts.count(), experts.total};
  if (!takes_experts(held, tokens, type) || !takes_weights(experts.gate_up) || !takes_weights(experts.down)) return {};
  const auto [x, x_scale, positions, counts] = sort_by_expert(held, tokens);
  at::Tensor hidden = local_gate(multiply_sorted(x, x_scale, experts.gate_up, experts.gate_up_scale, counts, type));
  at::Tensor hidden_scale;
  if (x_scale.defined()) std::tie(hidden, hidden_scale) = flashcomm::quantize(hidden);
  const at::Tensor rows = multiply_sorted(hidden, hidden_scale, experts.down, experts.down_scale, counts, type);
  return combine(rows, positions, tokens.weights, experts.count() == experts.total);
}

std::optional<at::Tensor> sorted_grouped_mm(const Grouped& operands, at::ScalarType type) {
  const Held held{0, operands.w.size(0), operands.w.size(0) + 1};
  const Routed tokens{operands.x, operands.x_scale, operands.groups.unsqueeze(1), {}};
  if (!takes_experts(held, tokens, type) || !takes_weights(operands.w)) return {};
  const auto [x, x_scale, positions, counts] = sort_by_expert(held, tokens);
  const at::Tensor rows = multiply_sorted(x, x_scale, operands.w, operands.w_scale, counts, type, operands.sum_bias);
  return combine(rows, positions, rows.new_ones({rows.size(0), 1}), /*has_every_expert=*/false);
}

}  // namespace flashcomm::ascend
