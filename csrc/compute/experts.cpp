#include "compute/experts.h"

#include <cstring>
#include <numeric>
#include <span>

#include "compute/cpu.h"
#include "compute/device_kernels.h"
#include "compute/halves.h"
#include "compute/local_mm.h"
#include "weights/format.h"

namespace flashcomm {
namespace {

// An expert takes at most this many tokens at a time on the CPU, so that its scratch does not grow with the prompt.
constexpr int64_t kMaxCpuRows = 256;

// The (token, choice) pairs that fall to some experts, sorted by expert.
class Assignments {
 public:
  Assignments(const at::Tensor& choices, int64_t first, int64_t count)
      : table_(cpu::empty({count + 2 + choices.numel()}, at::kLong)), count_(count) {
    const at::Tensor on_host = choices.cpu().contiguous();
    const std::span chosen(on_host.const_data_ptr<int64_t>(), on_host.numel());
    const auto is_here = [&](int64_t expert) { return expert >= first && expert < first + count; };
    int64_t *starts = table_.mutable_data_ptr<int64_t>(), *slots = starts + count + 2;
    std::fill(starts, slots, 0);
    for (const int64_t expert : chosen) {
      if (is_here(expert)) ++starts[expert - first + 2];
    }
    std::partial_sum(starts, slots, starts);
    for (int64_t slot = 0; slot < std::ssize(chosen); ++slot) {
      if (is_here(chosen[slot])) slots[starts[chosen[slot] - first + 1]++] = slot;
    }
  }

  // Where an expert's pairs begin; and for one past the last, where they all end.
  int64_t start(int64_t expert) const { return table_.const_data_ptr<int64_t>()[expert]; }
  // Each pair's index into the flattened choices.
  int64_t slot(int64_t pair) const { return table_.const_data_ptr<int64_t>()[count_ + 2 + pair]; }
  at::Tensor slots() const { return table_.narrow(0, count_ + 2, start(count_)); }

 private:
  at::Tensor table_;
  int64_t count_;
};

Operands expert_operands(const at::Tensor& x, const at::Tensor& x_scale, const at::Tensor& weights,
                         const at::Tensor& scales, int64_t expert, at::ScalarType type) {
  return {x, weights[expert].t(), {}, x_scale, scales.defined() ? scales[expert] : at::Tensor(), type};
}

// The operands of an expert's second matmul, for these rows.
Operands down_operands(const Experts& experts, int64_t expert, const at::Tensor& x, at::Tensor scale,
                       at::ScalarType type) {
  at::Tensor hidden =
      local_gate(local_mm(expert_operands(x, scale, experts.gate_up, experts.gate_up_scale, expert, type)));
  if (scale.defined()) std::tie(hidden, scale) = quantize(hidden);
  return expert_operands(hidden, scale, experts.down, experts.down_scale, expert, type);
}

// An expert after another, over scratch that is taken once. Their results stay in fp32.
class CpuExperts {
 public:
  CpuExperts(const Experts& experts, const Routed& routed, at::ScalarType type)
      : experts_{cpu::with_dense_rows(experts.gate_up), dense(experts.gate_up_scale),
                 cpu::with_dense_rows(experts.down), dense(experts.down_scale), experts.first},
        routed_{cpu::with_dense_rows(routed.x), dense(routed.x_scale), routed.choices,
                dense(routed.weights.to(at::kFloat))},
        pairs_(routed.choices, experts.first, experts.count()),
        hidden_(experts.down.size(1)),
        inner_(experts.gate_up.size(1) / 2),
        most_(std::min(routed.choices.numel(), kMaxCpuRows)),
        rows_(cpu::empty({most_, hidden_}, routed.x.scalar_type())),
        both_(cpu::empty({most_, 2 * inner_}, type)),
        gated_(cpu::empty({most_, inner_}, type)),
        results_(cpu::empty({most_, hidden_}, at::kFloat)) {
    if (!format_of(cpu::dtype_of(experts.down)).quantizes_x) return;
    codes_ = cpu::empty({most_, inner_}, at::kChar);
    scales_ = cpu::empty({most_}, at::kFloat);
  }

  at::Tensor run() const {
    at::Tensor total = cpu::empty(routed_.x.sizes(), at::kFloat);
    std::memset(total.mutable_data_ptr(), 0, total.nbytes());
    for (int64_t expert = 0; expert < experts_.count(); ++expert) {
      const int64_t end = pairs_.start(expert + 1), piece = even_piece(end - pairs_.start(expert), most_);
      for (int64_t first = pairs_.start(expert); first < end; first += piece) {
        add_expert(expert, first, std::min(piece, end - first), total.mutable_data_ptr<float>());
      }
    }
    return total;
  }

 private:
  static at::Tensor dense(const at::Tensor& any) { return any.defined() ? any.contiguous() : any; }

  void multiply(const at::Tensor& x, int64_t rows, const at::Tensor& weights, const at::Tensor& scales, int64_t expert,
                const at::Tensor& out) const {
    cpu::matmul(
        {.x = cpu::input_of(x),
         .weight = {cpu::element_of(weights, expert * weights.stride(0)), weights.stride(1), cpu::dtype_of(weights)},
         .out = cpu::output_of(out),
         .m = rows,
         .n = weights.size(1),
         .k = x.size(1),
         .x_scale = static_cast<const float*>(cpu::element_of(scales_)),
         .w_scale = static_cast<const float*>(cpu::element_of(scales, expert * weights.size(1)))});
  }

  void add_expert(int64_t expert, int64_t first, int64_t rows, float* total) const {
    const int64_t top_k = routed_.choices.size(1);
    float* scales = scales_.defined() ? scales_.mutable_data_ptr<float>() : nullptr;
    for (int64_t row = 0; row < rows; ++row) {
      const int64_t token = pairs_.slot(first + row) / top_k;
      std::memcpy(cpu::output_of(rows_).from(row, 0).data, cpu::input_of(routed_.x).from(token, 0).data,
                  hidden_ * rows_.element_size());
      if (scales != nullptr) scales[row] = routed_.x_scale.const_data_ptr<float>()[token];
    }
    multiply(rows_, rows, experts_.gate_up, experts_.gate_up_scale, expert, both_);
    cpu::gate({cpu::input_of(both_), cpu::output_of(gated_), rows, inner_});
    if (scales != nullptr)
      cpu::quantize({cpu::input_of(gated_), codes_.mutable_data_ptr<int8_t>(), scales, rows, inner_});
    multiply(scales != nullptr ? codes_ : gated_, rows, experts_.down, experts_.down_scale, expert, results_);
    for (int64_t row = 0; row < rows; ++row) {
      const int64_t slot = pairs_.slot(first + row), cols = hidden_;
      const float share = routed_.weights.const_data_ptr<float>()[slot];
      const float* __restrict from = results_.const_data_ptr<float>() + row * cols;
      float* __restrict to = total + slot / top_k * cols;
      for (int64_t col = 0; col < cols; ++col) to[col] += share * from[col];
    }
  }

  const Experts experts_;
  const Routed routed_;
  const Assignments pairs_;
  const int64_t hidden_, inner_, most_;
  const at::Tensor rows_, both_, gated_, results_;
  at::Tensor codes_, scales_;  // for a format that takes x quantised
};

// On an accelerator that has no grouped matmul for these experts.
at::Tensor run_one_by_one(const Experts& experts, const Routed& routed, at::ScalarType type) {
  const at::Tensor& x = routed.x;
  at::Tensor total = x.new_zeros(x.sizes(), at::kFloat);
  const Assignments pairs(routed.choices, experts.first, experts.count());
  if (pairs.start(experts.count()) == 0) return total;
  const at::Tensor slots = pairs.slots(), tokens = slots.div(routed.choices.size(1), "floor").to(x.device());
  const at::Tensor shares = routed.weights.reshape({-1, 1}).index_select(0, slots.to(x.device())).to(at::kFloat);
  for (int64_t expert = 0; expert < experts.count(); ++expert) {
    const int64_t begin = pairs.start(expert), end = pairs.start(expert + 1);
    if (begin == end) continue;
    const at::Tensor rows = tokens.slice(0, begin, end);
    const at::Tensor scale = routed.x_scale.defined() ? routed.x_scale.index_select(0, rows) : at::Tensor();
    const Operands down = down_operands(experts, expert, x.index_select(0, rows), scale, type);
    total.index_add_(0, rows, local_mm(down).to(at::kFloat).mul_(shares.slice(0, begin, end)));
  }
  return total;
}

}  // namespace

at::Tensor run_experts(const Experts& experts, const Routed& routed, at::ScalarType type) {
  const at::Tensor& x = routed.x;
  if (routed.choices.numel() == 0 || experts.gate_up.numel() == 0) return x.new_zeros(x.sizes(), at::kFloat);
  if (x.is_cpu()) return CpuExperts(experts, routed, type).run();
  if (experts.total == 1 && routed.choices.size(1) == 1) {  // such as a shared expert
    return local_mm(down_operands(experts, 0, x, routed.x_scale, type)).to(at::kFloat).mul_(routed.weights);
  }
  if (std::optional<at::Tensor> total = try_kernel(x.device(), &DeviceKernels::experts, experts, routed, type)) {
    return total->to(at::kFloat);
  }
  return run_one_by_one(experts, routed, type);
}

}  // namespace flashcomm
