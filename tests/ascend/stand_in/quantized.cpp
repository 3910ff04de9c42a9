// W8A8 and weight-quantised matmuls on one device. The sources:
//
//   In Ascend/op-plugin at 517f2e7d0f20, under docs/zh/custom_APIs/torch_npu/:
//     PyDQ  torch_npu-npu_dynamic_quant.md
//     PyQM  torch_npu-npu_quant_matmul.md
//     PyQ   torch_npu-npu_quantize.md
//   In hicann/ops-nn:
//     Q    quant/quantize/docs/aclnnQuantize.md, at e5c3fa932
//     QA   quant/quantize/op_api/aclnn_quantize.cpp, from v8.5.0 to v9.2.0-beta.1
//     DQ2  quant/dynamic_quant_v2/docs/aclnnDynamicQuantV2.md, at e77efbd8f3ce
//     QM5  matmul/quant_batch_matmul_v4/docs/aclnnQuantMatmulV5.md, at 3efe1eb7ef61
//     WQ   matmul/weight_quant_batch_matmul_v2/docs/aclnnWeightQuantBatchMatmulV2.md, at v9.0.0
//     WQA  matmul/weight_quant_batch_matmul_v2/op_host/op_api/aclnn_weight_quant_batch_matmul_v2.cpp, at v9.0.0
//     I4   matmul/convert_weight_to_int4_pack/op_host/op_api/aclnn_convert_weight_to_int4_pack.cpp, at v9.0.0
//
// DQ2 and QM5 list the A5 but give it no rules of its own, so here it follows those of the A2 and A3.
#include "quantized.h"

#include <algorithm>
#include <cmath>
#include <span>

#include "aclnn.h"
#include "matmul.h"

namespace stand_in {
namespace {

constexpr float kLargestInt8 = 127;
// For a row of zeros PyDQ's formula gives a scale of 0 and values of 0 / 0. No other finite row can give this value.
constexpr double kUndefinedInt8 = -128;

// Returns the scale.
float quantize_row(std::span<double> row) {
  float largest = 0;
  for (const double value : row) {
    if (std::isnan(value) || std::abs(value) > largest) largest = static_cast<float>(std::abs(value));
  }
  const float scale = largest / kLargestInt8;
  for (double& value : row) {
    const float quotient = static_cast<float>(value) / scale;
    value = std::isfinite(quotient) ? std::nearbyint(quotient) : kUndefinedInt8;
  }
  return scale;
}

Plan dynamic_quant(const Tensor& x, const OptionalTensor& smoothing, const OptionalTensor& groups, Type type,
                   const Tensor& out, const Tensor& scale, const OptionalTensor& offset) {
  if (smoothing || groups || offset || type != Type::kInt8) unimplemented("any dynamic quantisation but plain int8");
  require(chip() != Chip::kOther, "this chip has no dynamic quantisation (PyDQ)");
  require(is_16_bit(x.type), "x must be fp16 or bf16 (PyDQ, DQ2)");
  require(x.dims() >= 2, "x must have two dimensions or more (PyDQ)");
  require(x.format != Format::kNz, "x must not be NZ (PyDQ)");
  return {describe_input(x), [=] { quantize_rows(x.read(), out, scale); }};
}

Plan static_quant(const Tensor& x, const Tensor& scales, const OptionalTensor& offsets, Type type, int32_t axis,
                  const Tensor& out) {
  if (type != Type::kInt8 || x.axis(axis) != x.dims() - 1) unimplemented("any static quantisation but of rows to int8");
  require(x.type == Type::kFloat || x.type == Type::kBfloat16,
          "no type of scale suits any x but fp32 or bf16 (PyQ, Q)");
  require(scales.type == x.type, "the scales must have the type of x (PyQ, Q)");
  require(scales.shape == Shape{1} || scales.shape == Shape{x.size(-1)}, "the scales must be [1] or [K] (Q)");
  if (offsets) {
    const Type zero = offsets->type;
    require(offsets->shape == scales.shape, "the zero points must have the scales' shape (QA)");
    require(zero == Type::kInt8 || zero == Type::kUint8 || zero == Type::kInt32 || zero == Type::kBfloat16 ||
                (zero == Type::kFloat && chip() == Chip::kA5),
            "the zero points must be int8, uint8, int32 or bf16, or fp32 on an A5 (QA)");
    require((zero == Type::kBfloat16) == (scales.type == Type::kBfloat16),
            "x, the scales and the zero points must all be bf16 if one is (QA)");
  }
  return {describe_input(x), [=] { quantize_by(x.read(), scales, offsets, out); }};
}

void check_operands(const Tensor& x, const Tensor& w) {
  require(chip() != Chip::kOther, "this chip has no quantised matmul (PyQM)");
  require(x.type == Type::kInt8 && w.type == Type::kInt8, "x and w must be int8 (PyQM)");
  require(std::min(x.dims(), w.dims()) >= 2 && std::max(x.dims(), w.dims()) <= 6,
          "x and w must have 2 to 6 dimensions (PyQM)");
  require(x.size(-1) == w.size(-2), "w must be [K, N] (PyQM)");
  require(x.count() > 0 && w.count() > 0, "x and w must not be empty (PyQM, QM5)");
  require(x.format != Format::kNz, "x must not be NZ (PyQM)");
  require(x.is_contiguous(), "x must be contiguous (QM5)");
  require(w.is_contiguous() || w.transpose(-2, -1).is_contiguous(),
          "w must be contiguous, or the transpose of a contiguous matrix (QM5)");
  require(x.size(-1) <= 65535 && stored_width(w) <= 65535,
          "K, and N unless w is transposed, must not exceed 65535 (PyQM, QM5)");
}

// torch_npu passes some absent arguments as empty tensors.
bool is_given(const OptionalTensor& tensor) {
  return tensor && tensor->count() > 0;
}

Plan quant_matmul(const Tensor& x, const Tensor& w, const OptionalTensor& x_scale, const Tensor& w_scale,
                  const OptionalTensor& out_scale, const OptionalTensor& x_offset, const OptionalTensor& w_offset,
                  const OptionalTensor& out_offset, const OptionalTensor& bias, bool transpose_x, bool transpose_w,
                  int64_t group_size, const Tensor& out) {
  if (transpose_x || transpose_w || group_size != 0 || w_scale.type == Type::kInt64 || (bias && bias->dims() == 3)) {
    unimplemented("a quantised matmul with transpose flags, groups, a scale packed into int64 or a batched bias");
  }
  if (out.type == Type::kInt8 || out.type == Type::kInt32) unimplemented("a quantised matmul to integers");
  check_operands(x, w);
  require(is_16_bit(out.type), "the output must be fp16 or bf16 (PyQM)");
  require(!is_given(out_scale) && !is_given(x_offset) && !is_given(w_offset) && !is_given(out_offset),
          "an fp16 or bf16 output takes no offset, and no scale of its own (PyQM)");
  require(w_scale.type == Type::kFloat || (w_scale.type == Type::kBfloat16 && out.type == Type::kBfloat16),
          "scale must be fp32, or bf16 for a bf16 output (PyQM)");
  require(w_scale.shape == Shape{1} || w_scale.shape == Shape{w.size(-1)}, "scale must be [1] or [N] (PyQM)");
  require(!x_scale || (x_scale->type == Type::kFloat && x_scale->shape == Shape{x.size(-2)}),
          "pertoken_scale must be fp32 [M] (PyQM)");
  require(!bias || bias->shape == Shape{w.size(-1)}, "the bias must be [N] (PyQM)");
  require(!bias || bias->type == Type::kInt32 || bias->type == Type::kFloat ||
              (bias->type == Type::kBfloat16 && out.type == Type::kBfloat16),
          "the bias must be int32 or fp32, or bf16 for a bf16 output (PyQM, QM5)");
  return {describe_matmul(x, w, bias.has_value()), [=] { out.write(scaled_product(x, w, x_scale, w_scale, bias)); }};
}

// The codes of a transposed weight, as [N, K]. A word holds eight signed ones, the first lowest (I4).
Values codes_of(Tensor weight) {
  if (weight.type == Type::kInt8) return weight.transpose(0, 1).read();
  weight.offset /= 8;  // it is kept as the offset of a view of four-bit elements (WQA)
  Values codes;
  for (const double word : weight.transpose(0, 1).read()) {
    for (int shift = 0; shift < 32; shift += 4) {
      codes.push_back(static_cast<double>((static_cast<int64_t>(word) >> shift & 15) ^ 8) - 8);
    }
  }
  return codes;
}

Plan weight_quant_matmul(const Tensor& x, const Tensor& w, const Tensor& scale, const OptionalTensor& offset,
                         const OptionalTensor& out_scale, const OptionalTensor& out_offset, const OptionalTensor& bias,
                         int group_size, const Tensor& out) {
  if (out_scale || out_offset || bias || !offset || w.dims() != 2 || !w.transpose(0, 1).is_contiguous()) {
    unimplemented("a weight-quantised matmul of any but a transposed matrix with offsets, or with more arguments");
  }
  const int64_t k = w.size(0) * (w.type == Type::kInt32 ? 8 : 1), n = w.size(1);
  require(chip() != Chip::kOther, "this chip has no weight-quantised matmul (WQ)");
  require(is_16_bit(x.type) && x.dims() == 2 && x.is_contiguous(), "x must be a contiguous fp16 or bf16 matrix (WQ)");
  require(w.type == Type::kInt8 || w.type == Type::kInt32, "weight must be int8, or int4 in int32 (WQ)");
  require(x.size(1) == k && x.count() > 0 && n > 0, "x and weight must share k, and not be empty (WQA)");
  require(chip() == Chip::kA5 || std::max(k, n) <= 65535, "k and n must not exceed 65535 (WQA)");
  require(group_size == 0 || (group_size % 32 == 0 && group_size < k), "a group is a multiple of 32, below k (WQA)");
  const int64_t width = group_size == 0 ? k : group_size, groups = (k + width - 1) / width;
  for (const Tensor& each : {scale, *offset}) {
    require(each.type == x.type, "the scales and offsets must have the type of x (WQA)");
    require(each.shape == Shape{groups, n}, "the scales and offsets must be [groups, n] (WQA)");
    require(each.transpose(0, 1).is_contiguous(), "the scales and offsets must be transposed as weight is (WQA)");
  }
  return {describe_matmul(x, w, false), [=] {
            const Values rows = x.read(), codes = codes_of(w), scales = scale.read(), offsets = offset->read();
            Values sums(out.count());
            for (int64_t i = 0; i < std::ssize(sums); ++i) {
              for (int64_t depth = 0, col = i % n; depth < k; ++depth) {
                const int64_t at = depth / width * n + col;
                sums[i] += rows[i / n * k + depth] * (codes[col * k + depth] + offsets[at]) * scales[at];
              }
            }
            out.write(sums);
          }};
}

}  // namespace

void quantize_rows(Values values, const Tensor& out, const Tensor& scales) {
  const size_t length = out.size(-1);
  Values found(scales.count());
  for (size_t i = 0; i < found.size(); ++i) found[i] = quantize_row(std::span(values).subspan(i * length, length));
  out.write(values);
  scales.write(found);
}

void quantize_by(Values values, const Tensor& scales, const OptionalTensor& offsets, const Tensor& out) {
  const Values steps = scales.read(), zeros = offsets ? offsets->read() : Values{0};
  for (size_t i = 0; i < values.size(); ++i) {
    values[i] =
        std::clamp(std::nearbyint(values[i] / steps[i % steps.size()] + zeros[i % zeros.size()]), -128.0, 127.0);
  }
  out.write(values);
}

ACLNN_OP(Quantize, &static_quant)
ACLNN_OP(DynamicQuantV2, &dynamic_quant)
ACLNN_OP(WeightQuantBatchMatmulV2, &weight_quant_matmul)
ACLNN_OP(QuantMatmulV5, &quant_matmul)
ACLNN_OP(QuantMatmulWeightNz, &quant_matmul)

}  // namespace stand_in
