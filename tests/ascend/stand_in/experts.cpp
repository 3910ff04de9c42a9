// A mixture of experts: tokens sorted by expert, multiplied in groups, and put back. The sources:
//
//   In Ascend/op-plugin at 517f2e7d0f20, under docs/zh/custom_APIs/torch_npu/:
//     PyIR  torch_npu-npu_moe_init_routing_v2.md
//     PyGM  torch_npu-npu_grouped_matmul.md
//   In hicann/ops-transformer:
//     IR3  moe/moe_init_routing_v3/docs/aclnnMoeInitRoutingV3.md, at c29bc1069d32
//     GM5  gmm/grouped_matmul/docs/aclnnGroupedMatmulV5.md, at 0dd10d2d5e1d
//     GMD  gmm/grouped_matmul/op_host/grouped_matmul_def.cpp, of November 2025
//     TU   moe/moe_token_unpermute/docs/aclnnMoeTokenUnpermute.md, at 11af889ace73
//     TUK  moe/moe_token_unpermute/op_kernel/moe_token_unpermute.h, at c29bc1069d32
//
// What the documents leave undefined is filled with NaN, so that a result which depends on it shows.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "aclnn.h"
#include "matmul.h"

namespace stand_in {
namespace {

using Tensors = std::vector<Tensor>;
using OptionalTensors = std::optional<Tensors>;
using Ignored = const void*;

constexpr int64_t kRunningSums = 0, kCounts = 1;

void sort_by_expert(const Tensor& x, const Tensor& choices, const OptionalTensor& scale, int64_t total,
                    const Shape& range, const Tensor& rows, const Tensor& positions, const Tensor& counts,
                    const Tensor& row_scales) {
  const Values chosen = choices.read();
  require(std::ranges::max(chosen) < static_cast<double>(total), "a choice is not under expert_num (PyIR)");
  rows.fill(NAN);
  row_scales.fill(NAN);
  Values found(chosen.size(), -1), counted;
  int64_t next = 0;
  for (int64_t expert = range[0]; expert < range[1]; ++expert) {
    const int64_t start = next;
    for (int64_t slot = 0; slot < std::ssize(chosen); ++slot) {
      if (chosen[slot] != static_cast<double>(expert)) continue;
      rows.select(0, next).copy_from(x.select(0, slot / choices.size(1)));
      if (scale) row_scales.select(0, next).copy_from(scale->select(0, slot / choices.size(1)));
      found[slot] = static_cast<double>(next++);
    }
    counted.push_back(static_cast<double>(next - start));
  }
  positions.write(found);
  counts.write(counted);
}

Plan init_routing(const Tensor& x, const Tensor& choices, const OptionalTensor& scale, const OptionalTensor& offset,
                  int64_t active, int64_t /*capacity*/, int64_t total, int64_t drop_mode, int64_t counts_type,
                  bool gives_counts, int64_t quant_mode, const Shape& range, int64_t positions_type, const Tensor& rows,
                  const Tensor& positions, const Tensor& counts, const Tensor& row_scales) {
  if (drop_mode != 0 || counts_type != kCounts || !gives_counts || quant_mode != -1 || positions_type != 0) {
    unimplemented("any routing but a dropless one that does not quantise, and gives counts and gather indices");
  }
  require(chip() != Chip::kOther, "this chip has no such routing (PyIR)");
  require(is_floating(x.type) || x.type == Type::kInt8, "x must be fp32, fp16, bf16 or int8 (PyIR)");
  require(choices.type == Type::kInt32 && choices.size(0) == x.size(0), "expert_idx must be int32 [T, K] (PyIR)");
  require(!scale || (scale->type == Type::kFloat && scale->shape == Shape{x.size(0)}), "scale must be fp32 [T] (PyIR)");
  require(!offset, "there is no offset without static quantisation (PyIR)");
  require(active == choices.count(), "active_num must be T * K (IR3)");
  require(0 <= total && total <= 10240, "expert_num must be from 0 to 10240 (PyIR)");
  require(range.size() == 2 && 0 <= range[0] && range[0] < range[1] && range[1] <= total,
          "active_expert_range must lie within expert_num (PyIR)");
  return {describe_input(x).numbers("experts", range),
          [=] { sort_by_expert(x, choices, scale, total, range, rows, positions, counts, row_scales); }};
}

OptionalTensor only(const OptionalTensors& list) {
  if (!list || list->empty()) return {};
  if (list->size() > 1) unimplemented("a grouped matmul over lists of several tensors");
  return list->front();
}

void check_scales(const Tensor& x, const Tensor& w, const OptionalTensor& w_scale, const OptionalTensor& x_scale,
                  const Tensor& out) {
  if (x.type != Type::kInt8) {
    require(is_floating(x.type) && out.type == x.type && !w_scale && !x_scale,
            "a floating x gives its own type, and takes no scales (PyGM)");
    return;
  }
  if (!is_16_bit(out.type)) unimplemented("a grouped matmul to integers");
  require(w_scale && w_scale->type == (out.type == Type::kHalf ? Type::kFloat : Type::kBfloat16),
          "scale must be fp32 for an fp16 output, and bf16 for a bf16 one (PyGM)");
  require(w_scale && w_scale->shape == Shape{w.size(0), w.size(2)}, "scale must be [E, N] (GM5)");
  require(!x_scale || (x_scale->type == Type::kFloat && x_scale->shape == Shape{x.size(0)}),
          "per_token_scale must be fp32 [M] (PyGM, GM5)");
}

// PyGM wants the groups to cover x. GM5 allows fewer rows, which expert parallelism needs.
void multiply_groups(const Tensor& x, const Tensor& w, const OptionalTensor& w_scale, const OptionalTensor& x_scale,
                     const OptionalTensor& bias, Values ends, int64_t groups_type, const Tensor& out) {
  if (groups_type == kCounts) std::partial_sum(ends.begin(), ends.end(), ends.begin());
  require(ends.front() >= 0 && std::ranges::is_sorted(ends) && ends.back() <= static_cast<double>(x.size(0)),
          "the groups must have no negative size, and no more rows than x (GM5)");
  out.fill(NAN);
  for (int64_t group = 0, start = 0; group < std::ssize(ends); start = static_cast<int64_t>(ends[group++])) {
    const int64_t rows = static_cast<int64_t>(ends[group]) - start;
    if (rows == 0) continue;
    const auto of_group = [&](const OptionalTensor& all) { return all ? all->select(0, group) : OptionalTensor(); };
    out.narrow(0, start, rows)
        .write(scaled_product(x.narrow(0, start, rows), w.select(0, group),
                              x_scale ? x_scale->narrow(0, start, rows) : OptionalTensor(), of_group(w_scale),
                              of_group(bias)));
  }
}

Plan grouped_matmul(const Tensors& xs, const Tensors& weights, const OptionalTensors& biases,
                    const OptionalTensors& scales, const OptionalTensors& offsets,
                    const OptionalTensors& antiquant_scales, Ignored, const OptionalTensors& token_scales,
                    const OptionalTensor& groups, Ignored, Ignored, Ignored, int64_t split, int64_t grouped_axis,
                    int64_t groups_type, int64_t activation, Ignored, const Tensors& outs, Ignored, Ignored) {
  if (xs.size() != 1 || weights.size() != 1 || only(offsets) || only(antiquant_scales) || split < 2 ||
      grouped_axis != 0 || groups_type > kCounts || activation != 0) {
    unimplemented("any grouped matmul but that of one x by one stacked weight, with the rows in groups");
  }
  const Tensor &x = xs[0], &w = weights[0], &out = outs.at(0);
  const OptionalTensor w_scale = only(scales), x_scale = only(token_scales), bias = only(biases);
  require(chip() != Chip::kOther, "this chip has no grouped matmul (PyGM)");
  require(chip() != Chip::kA5 || toolkit_at_least(9, 0), "an A5 has no grouped matmul before CANN 9.0 (GMD)");
  require(x.dims() == 2 && w.dims() == 3 && x.size(1) == w.size(1) && x.type == w.type,
          "x must be [M, K] and the weight [E, K, N], of one type (PyGM)");
  require(x.is_contiguous() && (w.is_contiguous() || w.transpose(1, 2).is_contiguous()),
          "x must be contiguous, and the weight contiguous or transposed (PyGM)");
  require(x.size(1) < 65536 && stored_width(w) < 65536, "the innermost dimensions must be under 65536 (PyGM)");
  require(groups && groups->type == Type::kInt64 && groups->shape == Shape{w.size(0)} && w.size(0) <= 1024,
          "group_list must be int64, with an entry for each of at most 1024 groups (PyGM)");
  require(groups_type == kRunningSums || w.size(0) > 1, "a list of counts must have more than one (PyGM)");
  require(!bias || x.type != Type::kInt8 || bias->type == Type::kInt32, "the bias for int8 must be int32 (PyGM)");
  require(!bias || bias->shape == Shape{w.size(0), w.size(2)}, "the bias must be [E, N] (GM5)");
  check_scales(x, w, w_scale, x_scale, out);
  return {describe_matmul(x, w, bias.has_value()), [=, counts = groups.value_or(Tensor{})] {
            multiply_groups(x, w, w_scale, x_scale, bias, counts.read(), groups_type, out);
          }};
}

// The A2's and A3's kernel does not read a row whose weight is zero (TUK). The A5's is that of another op (TU), which
// does not read a row at position -1.
void weigh_and_sum(const Tensor& rows, const Tensor& positions, const Tensor& weights, const Tensor& out) {
  const Values where = positions.read(), shares = weights.read();
  const int64_t width = out.size(1);
  Values sums(out.count());
  for (int64_t slot = 0; slot < std::ssize(where); ++slot) {
    if (chip() == Chip::kA5 && where[slot] == -1) continue;
    require(0 <= where[slot] && where[slot] < static_cast<double>(rows.size(0)), "an index is out of range (TU)");
    if (chip() != Chip::kA5 && shares[slot] == 0) continue;
    const Values row = rows.select(0, static_cast<int64_t>(where[slot])).read();
    for (int64_t i = 0; i < width; ++i) sums[slot / weights.size(1) * width + i] += shares[slot] * row[i];
  }
  out.write(sums);
}

Plan unpermute(const Tensor& rows, const Tensor& positions, const OptionalTensor& weights, bool padded, Ignored,
               const Tensor& out) {
  if (!weights) unimplemented("an unpermute without weights");
  require(chip() != Chip::kOther && !padded, "this chip or mode has no unpermute (TU)");
  require(is_floating(rows.type) && rows.dims() == 2 && is_floating(weights->type) && weights->dims() == 2,
          "the tokens and the weights must be matrices of fp32, fp16 or bf16 (TU)");
  require(positions.type == Type::kInt32 && positions.shape == Shape{weights->count()},
          "sorted_indices must be int32 [T * K] (TU)");
  require(weights->size(1) <= 512, "K must not exceed 512 (TU)");
  return {describe_input(rows), [=, weights = *weights] { weigh_and_sum(rows, positions, weights, out); }};
}

}  // namespace

ACLNN_OP(MoeInitRoutingV3, &init_routing)
ACLNN_OP(GroupedMatmulV5, &grouped_matmul)
ACLNN_OP(MoeTokenUnpermute, &unpermute)

}  // namespace stand_in
