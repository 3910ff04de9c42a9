#include "matmul.h"

#include "aclnn.h"

namespace stand_in {
namespace {

template <class T>
std::vector<T> read_as(const Tensor& tensor) {
  const Values values = tensor.read();
  return {values.begin(), values.end()};
}

template <class Sum>
void append_product(const Tensor& x, const Tensor& w, Values& out) {
  if (x.dims() > 2 || w.dims() > 2) {
    const Tensor left = x.dims() < w.dims() ? x.unsqueeze(0) : x;
    const Tensor right = w.dims() < x.dims() ? w.unsqueeze(0) : w;
    const int64_t batch = left.size(0) == 1 ? right.size(0) : left.size(0);
    for (int64_t i = 0; i < batch; ++i) {
      append_product<Sum>(left.select(0, left.size(0) == 1 ? 0 : i), right.select(0, right.size(0) == 1 ? 0 : i), out);
    }
    return;
  }
  const int64_t inner = w.size(0);
  const int64_t columns = w.size(1);
  const std::vector<Sum> left = read_as<Sum>(x);
  const std::vector<Sum> right = read_as<Sum>(w);
  for (int64_t row = 0; row < x.size(0); ++row) {
    std::vector<Sum> sums(columns);
    for (int64_t k = 0; k < inner; ++k) {
      const Sum factor = left[row * inner + k];
      for (int64_t column = 0; column < columns; ++column) sums[column] += factor * right[k * columns + column];
    }
    out.insert(out.end(), sums.begin(), sums.end());
  }
}

Plan matmul(const Tensor& x, const Tensor& w, const Tensor& out, int8_t /*precision*/) {
  return {describe_matmul(x, w, false), [=] { out.write(multiply(x, w)); }};
}

// beta * bias + alpha * x @ w. Where beta is zero, the bias is not read.
Plan addmm(const Tensor& bias, const Tensor& x, const Tensor& w, Scalar beta, Scalar alpha, const Tensor& out,
           int8_t /*precision*/) {
  return {describe_matmul(x, w, true), [=] {
            const Values added = beta.value == 0 ? Values(out.count()) : bias.expand(out.shape).read();
            Values values = multiply(x, w);
            for (size_t i = 0; i < values.size(); ++i) values[i] = beta.value * added.at(i) + alpha.value * values[i];
            out.write(values);
          }};
}

}  // namespace

Values multiply(const Tensor& x, const Tensor& w) {
  const Tensor left = x.dims() == 1 ? x.unsqueeze(0) : x;
  const Tensor right = w.dims() == 1 ? w.unsqueeze(1) : w;
  require(left.size(-1) == right.size(-2), "cannot multiply " + to_string(x.shape) + " by " + to_string(w.shape));
  Values out;
  const auto append = x.type == Type::kInt8 ? append_product<int32_t> : append_product<float>;
  append(left, right, out);
  return out;
}

Values scaled_product(const Tensor& x, const Tensor& w, const OptionalTensor& x_scale, const OptionalTensor& w_scale,
                      const OptionalTensor& bias) {
  const Values by_row = x_scale ? x_scale->read() : Values{1};
  const Values by_column = w_scale ? w_scale->read() : Values{1};
  const Values added = bias ? bias->read() : Values{0};
  const bool bias_is_scaled = bias && bias->type == Type::kInt32;
  const size_t columns = w.size(-1);
  Values values = multiply(x, w);
  for (size_t i = 0; i < values.size(); ++i) {
    const double scale = by_row[i / columns % by_row.size()] * by_column[i % by_column.size()];
    values[i] = scale * values[i] + (bias_is_scaled ? scale : 1) * added[i % added.size()];
  }
  return values;
}

int64_t stored_width(const Tensor& w) {
  return w.size(w.is_contiguous() ? -1 : -2);
}

Details describe_matmul(const Tensor& x, const Tensor& w, bool has_bias, const std::optional<std::string>& group,
                        const std::optional<std::string>& comm_mode) {
  return Details()
      .text("group", group)
      .text("comm_mode", comm_mode)
      .text("x_type", name_of(x.type))
      .numbers("x_shape", x.shape)
      .numbers("x_strides", x.strides)
      .numbers("w_shape", w.shape)
      .numbers("w_strides", w.strides)
      .number("w_data", reinterpret_cast<intptr_t>(w.data()))
      .text("w_format", w.format == Format::kNz ? "NZ" : "ND")
      .flag("has_bias", has_bias);
}

ACLNN_OP(Mm, &matmul)
ACLNN_OP(Matmul, &matmul)
ACLNN_OP(MatmulWeightNz, &matmul)
ACLNN_OP(BatchMatMul, &matmul)
ACLNN_OP(Addmm, &addmm)
ACLNN_OP(AddmmWeightNz, &addmm)
ACLNN_OP(Baddbmm, &addmm)
ACLNN_OP(InplaceAddmm, [](const Tensor& self, const Tensor& x, const Tensor& w, Scalar beta, Scalar alpha,
                          int8_t precision) { return addmm(self, x, w, beta, alpha, self, precision); })

}  // namespace stand_in
