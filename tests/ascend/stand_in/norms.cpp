// RMS norms, with or without a sum before them and a quantisation after. The sources:
//
//   In Ascend/op-plugin at 517f2e7d0f20, under docs/zh/custom_APIs/torch_npu/:
//     PyN    torch_npu-npu_rms_norm.md
//     PyAN   torch_npu-npu_add_rms_norm.md
//     PyAND  torch_npu-npu_add_rms_norm_dynamic_quant.md
//     PyANQ  torch_npu-npu_add_rms_norm_quant.md
//   In hicann/ops-nn at e5c3fa932, under norm/:
//     GN     gemma_rms_norm/docs/aclnnGemmaRmsNorm.md
//     AND2   add_rms_norm_dynamic_quant/docs/aclnnAddRmsNormDynamicQuantV2.md
//   In the same, at each release's tag:
//     GND    gemma_rms_norm/op_host/gemma_rms_norm_def.cpp
//     ANQ2   add_rms_norm_quant_v2/docs/aclnnAddRmsNormQuantV2.md
//     K35    add_rms_norm_quant/op_kernel/ and add_rms_norm_dynamic_quant/op_kernel/, the A5's *_apt.cpp and arch35/
#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>

#include "aclnn.h"
#include "quantized.h"

namespace stand_in {
namespace {

using Flags = std::vector<bool>;

bool is_a5_before(int major, int minor) {
  return chip() == Chip::kA5 && !toolkit_at_least(major, minor);
}

// Norms each row of `values` in place, and returns the reciprocal of each one's root mean square.
Values normalize(Values& values, const Tensor& gamma, double epsilon, double offset = 0) {
  const Values weights = gamma.read();
  Values factors;
  for (size_t start = 0; start < values.size(); start += weights.size()) {
    const std::span row = std::span(values).subspan(start, weights.size());
    const double squares = std::inner_product(row.begin(), row.end(), row.begin(), 0.0);
    factors.push_back(1 / std::sqrt(squares / static_cast<double>(row.size()) + epsilon));
    for (size_t i = 0; i < row.size(); ++i) row[i] *= factors.back() * (weights[i] + offset);
  }
  return factors;
}

// Writes x1 + x2 to `sum`, and returns it as it was rounded there.
Values add_into(const Tensor& x1, const Tensor& x2, const Tensor& sum) {
  Values values = x1.read();
  std::ranges::transform(values, x2.read(), values.begin(), std::plus());
  sum.write(values);
  return sum.read();
}

// The norm of x1 + x2, plus beta. The sum goes to `sum`.
Values add_and_normalize(const Tensor& x1, const Tensor& x2, const Tensor& gamma, const OptionalTensor& beta,
                         double epsilon, const Tensor& sum) {
  Values values = add_into(x1, x2, sum);
  normalize(values, gamma, epsilon);
  if (is_a5_before(9, 1)) return values;  // these kernels take beta, and never read it (K35)
  if (beta) std::ranges::transform(values, beta->expand(x1.shape).read(), values.begin(), std::plus());
  return values;
}

void check_norm(const Tensor& x, const Tensor& gamma, const std::string& source) {
  require(is_floating(x.type), "x must be fp32, fp16 or bf16 (" + source + ")");
  require(x.dims() <= 8 && x.format != Format::kNz, "x must be ND, with at most 8 dimensions (" + source + ")");
  require(gamma.dims() > 0 && gamma.dims() <= x.dims() &&
              std::equal(gamma.shape.rbegin(), gamma.shape.rend(), x.shape.rbegin()),
          "gamma must have the last dimensions of x (" + source + ")");
}

void check_add_norm(const Tensor& x1, const Tensor& x2, const Tensor& gamma, const std::string& source) {
  require(chip() != Chip::kOther, "this chip has no fused add and norm (" + source + ")");
  check_norm(x1, gamma, source);
  require(x1.count() > 0, "x1 must not be empty (" + source + ")");
  require(x2.shape == x1.shape && x2.type == x1.type, "x2 must have the shape and type of x1 (" + source + ")");
  require(gamma.type == x1.type, "gamma must have the type of x1 (" + source + ")");
}

Plan plan_norm(const Tensor& x, const Tensor& gamma, double epsilon, double offset, const Tensor& out,
               const Tensor& factors) {
  return {describe_input(x), [=] {
            Values values = x.read();
            factors.write(normalize(values, gamma, epsilon, offset));
            out.write(values);
          }};
}

Plan rms_norm(const Tensor& x, const Tensor& gamma, double epsilon, const Tensor& out, const Tensor& factors) {
  check_norm(x, gamma, "PyN");
  require(x.dims() >= 2, "x must have two dimensions or more (PyN)");
  require(gamma.type == x.type || (gamma.type == Type::kFloat && chip() != Chip::kOther),
          "gamma must have the type of x, or be fp32 (PyN)");
  return plan_norm(x, gamma, epsilon, 0, out, factors);
}

Plan gemma_rms_norm(const Tensor& x, const Tensor& gamma, double epsilon, const Tensor& out, const Tensor& factors) {
  require(chip() != Chip::kOther, "this chip has no such norm (GN)");
  require(!is_a5_before(9, 2), "an A5 has no kernel of this norm before CANN 9.2 (GND)");
  check_norm(x, gamma, "GN");
  require(gamma.type == x.type, "gamma must have the type of x (GN)");
  return plan_norm(x, gamma, epsilon, 1, out, factors);
}

Plan add_rms_norm(const Tensor& x1, const Tensor& x2, const Tensor& gamma, double epsilon, const Tensor& out,
                  const Tensor& factors, const Tensor& sum) {
  check_add_norm(x1, x2, gamma, "PyAN");
  return {describe_input(x1), [=] {
            Values values = add_into(x1, x2, sum);
            factors.write(normalize(values, gamma, epsilon));
            out.write(values);
          }};
}

Plan add_rms_norm_dynamic_quant(const Tensor& x1, const Tensor& x2, const Tensor& gamma,
                                const OptionalTensor& smoothing, const OptionalTensor& second_smoothing,
                                const OptionalTensor& beta, double epsilon, const std::optional<Flags>& outputs,
                                const Tensor& out, const Tensor& /*second_out*/, const Tensor& sum,
                                const Tensor& scales, const Tensor& /*second_scales*/) {
  require(!outputs || (outputs->size() == 2 && (outputs->front() || outputs->back())),
          "the output mask must have two flags, of which one is set (PyAND, AND2)");
  if (smoothing || second_smoothing || (outputs && outputs->back()) || out.type != Type::kInt8) {
    unimplemented("a norm with smoothing, a second output or any quantisation but int8");
  }
  check_add_norm(x1, x2, gamma, "PyAND");
  require(is_16_bit(x1.type), "x1 must be fp16 or bf16 (PyAND, AND2)");
  require(x1.dims() >= 2 && gamma.dims() == 1, "x1 must have two dimensions or more, and gamma one (PyAND)");
  require(!beta || (beta->shape == gamma.shape && beta->type == gamma.type), "beta must be like gamma (PyAND)");
  return {describe_input(x1),
          [=] { quantize_rows(add_and_normalize(x1, x2, gamma, beta, epsilon, sum), out, scales); }};
}

Plan add_rms_norm_quant(const Tensor& x1, const Tensor& x2, const Tensor& gamma, const Tensor& scales,
                        const OptionalTensor& second_scales, const OptionalTensor& offsets,
                        const OptionalTensor& /*second_offsets*/, const OptionalTensor& beta, int64_t /*axis*/,
                        double epsilon, bool divides, const Tensor& out, const Tensor& /*second_out*/,
                        const Tensor& sum, const OptionalTensor& normed) {
  if (second_scales || normed || !divides || out.type != Type::kInt8) {
    unimplemented("a norm with a second output, or any static quantisation but by division to int8");
  }
  check_add_norm(x1, x2, gamma, "PyANQ");
  require(is_16_bit(x1.type), "x1 must be fp16 or bf16 (PyANQ)");
  const auto fits = [&](const Tensor& vector, Type beside_fp16) {
    return vector.shape == gamma.shape && vector.type == (x1.type == Type::kHalf ? beside_fp16 : Type::kBfloat16);
  };
  require(fits(scales, Type::kFloat) && (!offsets || fits(*offsets, Type::kInt32)),
          "the scales and zero points must have gamma's shape, and be fp32 and int32, or bf16 like x1 (PyANQ)");
  require(!beta || fits(*beta, Type::kHalf), "beta must be like gamma (PyANQ)");
  // Only V2 has a beta. Before 9.1 the call passes every check, and loses it.
  require(!beta || is_a5_before(9, 1) || !is_a5_before(9, 2), "an A5 has no V2 before CANN 9.2 (ANQ2)");
  return {describe_input(x1),
          [=] { quantize_by(add_and_normalize(x1, x2, gamma, beta, epsilon, sum), scales, offsets, out); }};
}

}  // namespace

ACLNN_OP(RmsNorm, &rms_norm)
ACLNN_OP(GemmaRmsNorm, &gemma_rms_norm)
ACLNN_OP(AddRmsNorm, &add_rms_norm)
ACLNN_OP(AddRmsNormDynamicQuantV2, &add_rms_norm_dynamic_quant)
ACLNN_OP(AddRmsNormQuantV2, &add_rms_norm_quant)
ACLNN_OP(AddRmsNormQuant, [](const Tensor& x1, const Tensor& x2, const Tensor& gamma, const Tensor& scales,
                             const OptionalTensor& second_scales, const OptionalTensor& offsets,
                             const OptionalTensor& second_offsets, int64_t axis, double epsilon, bool divides,
                             const Tensor& out, const Tensor& second_out, const Tensor& sum) {
  return add_rms_norm_quant(x1, x2, gamma, scales, second_scales, offsets, second_offsets, {}, axis, epsilon, divides,
                            out, second_out, sum, {});
})

CANN_API Flags* aclCreateBoolArray(const bool* values, uint64_t count) {
  return new Flags(values, values + count);
}

CANN_API Status aclDestroyBoolArray(const Flags* flags) {
  delete flags;
  return kSuccess;
}

}  // namespace stand_in
