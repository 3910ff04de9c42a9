#include "compute/experts.h"

#include <numeric>
#include <span>

#include "compute/cpu.h"
#include "compute/device_kernels.h"
#include "compute/halves.h"
#include "compute/local_mm.h"

namespace flashcomm {
namespace {

// An expert takes at most this many tokens at a time on the CPU, so that its scratch does not grow with the prompt.
constexpr int64_t kMaxCpuRows = 512;

// The (token, choice) pairs that fall to these experts, sorted by expert.
struct Assignments {
  at::Tensor slots;             // indices into the flattened choices
  at::Tensor tokens;            // the rows of x
  std::vector<int64_t> starts;  // where each expert's begin, and where the last one's end
};

Assignments assign(const at::Tensor& choices, int64_t first, int64_t count) {
  const at::Tensor on_host = choices.cpu().contiguous();
  const std::span chosen(on_host.const_data_ptr<int64_t>(), on_host.numel());
  const auto is_here = [&](int64_t expert) { return expert >= first && expert < first + count; };

  std::vector<int64_t> starts(count + 1);
  for (const int64_t expert : chosen) {
    if (is_here(expert)) ++starts[expert - first + 1];
  }
  std::partial_sum(starts.begin(), starts.end(), starts.begin());

  const at::Tensor table = cpu::empty({2, starts.back()}, at::kLong);
  auto entries = table.accessor<int64_t, 2>();
  std::vector<int64_t> next = starts;
  for (int64_t slot = 0; slot < std::ssize(chosen); ++slot) {
    if (!is_here(chosen[slot])) continue;
    const int64_t position = next[chosen[slot] - first]++;
    entries[0][position] = slot;
    entries[1][position] = slot / choices.size(1);
  }
  const at::Tensor on_device = table.to(choices.device());
  return {on_device[0], on_device[1], std::move(starts)};
}

Operands expert_operands(const at::Tensor& x, const at::Tensor& x_scale, const at::Tensor& weights,
                         const at::Tensor& scales, int64_t expert, at::ScalarType type) {
  return {x, weights[expert].t(), {}, x_scale, scales.defined() ? scales[expert] : at::Tensor(), type};
}

// The operands of an expert's second matmul, for these rows.
Operands down_operands(const Experts& experts, int64_t expert, const at::Tensor& x, at::Tensor scale,
                       at::ScalarType type) {
  at::Tensor hidden =
      local_swiglu(local_mm(expert_operands(x, scale, experts.gate_up, experts.gate_up_scale, expert, type)));
  if (scale.defined()) std::tie(hidden, scale) = quantize(hidden);
  return expert_operands(hidden, scale, experts.down, experts.down_scale, expert, type);
}

// total[tokens[i]] += shares[i] * row i of the product, which stays in fp32.
void accumulate_on_cpu(const Operands& product, const int64_t* tokens, const float* shares, const at::Tensor& total) {
  const int64_t rows = product.x.size(0), cols = total.size(1);
  const at::Tensor result = cpu::empty({rows, cols}, at::kFloat);
  cpu::matmul(product, {0, rows, 0, cols}, cpu::output_of(result));
  for (int64_t row = 0; row < rows; ++row) {
    const float* __restrict from = result.const_data_ptr<float>() + row * cols;
    float* __restrict to = total.mutable_data_ptr<float>() + tokens[row] * cols;
    for (int64_t col = 0; col < cols; ++col) to[col] += shares[row] * from[col];
  }
}

at::Tensor run_one_by_one(const Experts& experts, const Routed& routed, at::ScalarType type) {
  const at::Tensor &x = routed.x, &weights = routed.weights;
  at::Tensor total = new_tensor(x.sizes(), x.options().dtype(at::kFloat)).zero_();
  const int64_t count = experts.count();
  const auto [slots, tokens, starts] = assign(routed.choices, experts.first, count);
  if (starts.back() == 0) return total;
  const at::Tensor shares = weights.reshape({-1, 1}).index_select(0, slots).to(at::kFloat);

  for (int64_t expert = 0; expert < count; ++expert) {
    const int64_t assigned = starts[expert + 1] - starts[expert];
    const int64_t piece = x.is_cpu() ? even_piece(assigned, kMaxCpuRows) : assigned;
    for (int64_t begin = starts[expert]; begin < starts[expert + 1]; begin += piece) {
      const int64_t end = std::min(begin + piece, starts[expert + 1]);
      const at::Tensor rows = tokens.slice(0, begin, end);
      const auto rows_of = [&](const at::Tensor& all) {
        return !all.defined() || (all.size(0) == 1 && end - begin == 1) ? all : all.index_select(0, rows);
      };
      const Operands down = down_operands(experts, expert, rows_of(x), rows_of(routed.x_scale), type);
      if (x.is_cpu()) {
        accumulate_on_cpu(down, rows.const_data_ptr<int64_t>(), shares.const_data_ptr<float>() + begin, total);
      } else {
        total.index_add_(0, rows, local_mm(down).to(at::kFloat).mul_(shares.slice(0, begin, end)));
      }
    }
  }
  return total;
}

}  // namespace

at::Tensor run_experts(const Experts& experts, const Routed& routed, at::ScalarType type) {
  const at::Tensor& x = routed.x;
  if (routed.choices.numel() == 0 || experts.down.numel() == 0) return x.new_zeros(x.sizes(), at::kFloat);
  if (!x.is_cpu() && experts.total == 1 && routed.choices.size(1) == 1) {  // such as a shared expert
    return local_mm(down_operands(experts, 0, x, routed.x_scale, type)).to(at::kFloat).mul_(routed.weights);
  }
  if (std::optional<at::Tensor> total = try_kernel(x.device(), &DeviceKernels::experts, experts, routed, type)) {
    return total->to(at::kFloat);
  }
  return run_one_by_one(experts, routed, type);
}

}  // namespace flashcomm
