// Ops that pair the two halves of a dimension: the rotary embedding and SwiGLU. The sources:
//
//   In Ascend/op-plugin at 517f2e7d0f20, under docs/zh/custom_APIs/torch_npu/:
//     PyR  torch_npu-npu_rotary_mul.md
//     PyS  torch_npu-npu_swiglu.md
//   R  hicann/ops-transformer at c29bc1069d32, posembedding/rotary_position_embedding/docs/
//   S  hicann/ops-nn at e5c3fa932, activation/swi_glu/docs/aclnnSwiGlu.md
//
// PyR and R do not list the A5, so here it follows the rules of the A2 and A3.
#include <cmath>

#include "aclnn.h"

namespace stand_in {
namespace {

constexpr int64_t kRotateHalves = 0;

// The op is not told which dimension is which: it must be able to read the shapes as one of its layouts.
bool is_known_layout(const Shape& x, const Shape& angles) {
  const auto fits = [&](size_t batch, size_t positions, size_t heads) {
    const bool for_each_head = angles[heads] == x[heads] && angles[batch] == x[batch];
    const bool for_all_heads = angles[heads] == 1 && (angles[batch] == 1 || angles[batch] == x[batch]);
    return x[batch] < 1000 && x[heads] < 1000 && angles[positions] == x[positions] && (for_each_head || for_all_heads);
  };
  return fits(0, 2, 1) || fits(0, 1, 2) || fits(1, 0, 2);
}

Plan rotate(const Tensor& given, const Tensor& cos, const Tensor& sin, int64_t mode, const Tensor& out) {
  if (mode != kRotateHalves) unimplemented("any rotary mode but half");
  require(is_floating(given.type) && cos.type == given.type && sin.type == given.type,
          "x, cos and sin must all be fp32, fp16 or bf16 (R)");
  require((given.dims() == 3 || given.dims() == 4) && cos.dims() == given.dims() && sin.shape == cos.shape,
          "x must have 3 or 4 dimensions, and cos and sin one shape with as many (PyR, R)");
  const int64_t width = given.size(-1), half = width / 2;
  require(cos.size(-1) == width && width % 2 == 0 && width < 896, "D must be even, and under 896 (PyR, R)");
  const auto batched = [](const Tensor& tensor) { return tensor.dims() == 3 ? tensor.unsqueeze(0) : tensor; };
  require(is_known_layout(batched(given).shape, batched(cos).shape),
          "x must be BNSD, BSND or SBND with B and N under 1000, and cos and sin must have every position (PyR, R)");
  return {describe_input(given), [=] {
            const Values x = given.read(), c = cos.expand(given.shape).read(), s = sin.expand(given.shape).read();
            Values values(x.size());
            for (int64_t i = 0; i < std::ssize(x); ++i) {
              values[i] = x[i] * c[i] + (i % width < half ? -x[i + half] : x[i - half]) * s[i];
            }
            out.write(values);
          }};
}

Plan swiglu(const Tensor& x, int64_t dim, const Tensor& out) {
  require(chip() != Chip::kOther, "this chip has no SwiGLU (S)");
  require(is_floating(x.type), "x must be fp32, fp16 or bf16 (PyS, S)");
  require(x.count() > 0 && x.is_contiguous(), "x must be contiguous, and not empty (PyS)");
  require(x.size(dim) % 2 == 0, "the dimension that is halved must be even (PyS, S)");
  return {describe_input(x), [=] {
            const int64_t half = x.size(dim) / 2;
            const Values gates = x.narrow(dim, 0, half).read();
            Values values = x.narrow(dim, half, half).read();
            for (size_t i = 0; i < values.size(); ++i) values[i] *= gates[i] / (1 + std::exp(-gates[i]));
            out.write(values);
          }};
}

}  // namespace

ACLNN_OP(RotaryPositionEmbedding, &rotate)
ACLNN_OP(RotaryPositionEmbeddingV2, [](const Tensor& x, const Tensor& cos, const Tensor& sin, int64_t mode,
                                       const OptionalTensor& matrix, const Tensor& out) {
  if (matrix) unimplemented("a rotation by a matrix");
  return rotate(x, cos, sin, mode, out);
})
ACLNN_OP(SwiGlu, &swiglu)

}  // namespace stand_in
