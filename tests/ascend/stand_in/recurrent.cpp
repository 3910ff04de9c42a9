// What transformers' gated-delta layers need beyond the usual ops. Each computes what the ATen op of its name does.
#include <cmath>

#include "aclnn.h"

namespace stand_in {
namespace {

void convolve(const Tensor& x, const Tensor& w, const OptionalTensor& bias, int64_t stride, int64_t padding,
              int64_t dilation, const Tensor& out) {
  const int64_t channels = x.size(1), length = x.size(2), taps = w.size(2), steps = out.size(2);
  const Values inputs = x.read(), weights = w.read(), added = bias ? bias->read() : Values(channels);
  Values values(out.count());
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    const int64_t line = i / steps, channel = line % channels;
    values[i] = added[channel];
    for (int64_t tap = 0; tap < taps; ++tap) {
      const int64_t at = i % steps * stride - padding + tap * dilation;
      if (0 <= at && at < length) values[i] += inputs[line * length + at] * weights[channel * taps + tap];
    }
  }
  out.write(values);
}

Plan convolution(const Tensor& x, const Tensor& w, const OptionalTensor& bias, const Shape& stride,
                 const Shape& padding, const Shape& dilation, bool transposed, const Shape& /*output_padding*/,
                 int64_t groups, const Tensor& out, int8_t /*precision*/) {
  if (x.dims() != 3 || transposed || groups != x.size(1) || groups != w.size(0)) {
    unimplemented("any convolution but a depthwise one in one dimension");
  }
  require(is_floating(x.type) && is_floating(w.type), "x and the weight must be fp32, fp16 or bf16");
  return {describe_input(x), [=] { convolve(x, w, bias, stride.at(0), padding.at(0), dilation.at(0), out); }};
}

// Solves a @ out = b by forward substitution, for each matrix of a batch.
void solve_lower(const Tensor& b, const Tensor& a, bool unit_diagonal, const Tensor& out) {
  const int64_t size = b.size(-2), width = b.size(-1);
  const Values factors = a.read();
  Values values = b.read();
  for (int64_t line = 0; line * width < std::ssize(values); ++line) {
    const int64_t row = line % size, top = line - row;
    for (int64_t column = 0; column < width; ++column) {
      double& value = values[line * width + column];
      for (int64_t k = 0; k < row; ++k) value -= factors[line * size + k] * values[(top + k) * width + column];
      if (!unit_diagonal) value /= factors[line * size + row];
    }
  }
  out.write(values);
}

}  // namespace

ACLNN_OP(Convolution, &convolution)

ACLNN_OP(TriangularSolve, [](const Tensor& b, const Tensor& a, bool upper, bool transpose, bool unit_diagonal,
                             const Tensor& out, const Tensor& copy_of_a) {
  if (upper || transpose) unimplemented("solving any but a lower triangle");
  solve_lower(b, a, unit_diagonal, out);
  copy_of_a.copy_from(a);
})

ACLNN_OP(Eye, [](int64_t rows, int64_t columns, const Tensor& out) {
  Values values(rows * columns);
  for (int64_t i = 0; i < rows && i < columns; ++i) values[i * columns + i] = 1;
  out.write(values);
})

ACLNN_OP(Softplus, [](const Tensor& x, Scalar beta, Scalar threshold, const Tensor& out) {
  Values values = x.read();
  for (double& value : values) {
    if (value * beta.value <= threshold.value) value = std::log1p(std::exp(value * beta.value)) / beta.value;
  }
  out.write(values);
})

}  // namespace stand_in
