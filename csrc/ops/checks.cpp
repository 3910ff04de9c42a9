#include "ops/checks.h"

#include <algorithm>

#include "common/scalar_names.h"

namespace flashcomm {
namespace {

// Keeps group_size * align, and the padded row count, far from overflow.
constexpr int64_t kLargestFactor = int64_t{1} << 20;

bool holds(const c10::SymBool& condition) {
  return condition.expect_true(__FILE__, __LINE__);
}

bool is_summable(at::ScalarType type) {
  return type == at::kFloat || type == at::kBFloat16 || type == at::kHalf;
}

void check_dense(const char* op, const char* name, const at::Tensor& tensor) {
  TORCH_CHECK_VALUE(tensor.layout() == at::kStrided && !tensor.is_quantized() && !tensor.is_nested(), op, ": ", name,
                    " must be a plain dense tensor");
}

void check_companion(const char* op, const char* name, const at::Tensor& tensor, const at::Tensor& x,
                     at::ScalarType type) {
  check_dense(op, name, tensor);
  TORCH_CHECK_VALUE(tensor.device() == x.device(), op, ": x is on ", x.device(), " but ", name, " is on ",
                    tensor.device(), "; they must be on one device");
  TORCH_CHECK_TYPE(tensor.scalar_type() == type, op, ": x is ", name_of(x.scalar_type()), " and ", name, " is ",
                   name_of(tensor.scalar_type()), ", but ", name, " must be ", name_of(type));
}

void check_vector(const char* op, const char* name, const at::Tensor& vector, const c10::SymInt& length,
                  const char* one_per) {
  TORCH_CHECK_VALUE(vector.dim() == 1 && holds(vector.sym_size(0).sym_eq(length)), op, ": ", name, " is ",
                    vector.sym_sizes(), " but must be [", length, "], one value for each ", one_per);
}

}  // namespace

void check_summand(const char* op, const at::Tensor& x) {
  check_dense(op, "x", x);
  TORCH_CHECK_VALUE(x.dim() == 2, op, ": x is ", x.sym_sizes(),
                    " but must be 2-D, with a row for each token; flatten the leading dimensions");
  TORCH_CHECK_TYPE(is_summable(x.scalar_type()), op, ": x is ", name_of(x.scalar_type()),
                   ", but must be float32, bfloat16 or float16");
}

at::ScalarType check_mm(const char* op, const MmArguments& args) {
  const at::Tensor &x = args.x, &w = args.w;
  check_summand(op, x);
  check_companion(op, "w", w, x, x.scalar_type());
  TORCH_CHECK_VALUE(w.dim() == 2 && holds(w.sym_size(0).sym_eq(x.sym_size(1))), op, ": x is ", x.sym_sizes(),
                    " but w is ", w.sym_sizes(), "; w must be [K, N], so pass weight.t() for an nn.Linear weight");
  TORCH_CHECK_VALUE(!args.x_scale && !args.w_scale, op, ": x_scale and w_scale are for int8 x and w, but x is ",
                    name_of(x.scalar_type()));
  const at::ScalarType out_type = args.out_dtype.value_or(x.scalar_type());
  TORCH_CHECK_TYPE(out_type == x.scalar_type(), op, ": out_dtype is ", name_of(out_type), ", but a ",
                   name_of(x.scalar_type()), " x gives a result of its own type");
  if (args.bias) {
    check_companion(op, "bias", *args.bias, x, out_type);
    check_vector(op, "bias", *args.bias, w.sym_size(1), "column of w");
  }
  parse_fusion(args.fusion);
  parse_comm_mode(args.comm_mode);
  return out_type;
}

void check_scatter(const char* op, int64_t group_size, int64_t align) {
  TORCH_CHECK_VALUE(group_size >= 1 && group_size <= kLargestFactor, op, ": group_size is ", group_size,
                    ", but must be the number of ranks in the group");
  TORCH_CHECK_VALUE(align >= 1 && align <= kLargestFactor, op, ": align is ", align, ", but must be from 1 to ",
                    kLargestFactor);
}

void check_gather(const char* op, const at::Tensor& x, const c10::SymInt& num_tokens) {
  check_dense(op, "x", x);
  TORCH_CHECK_VALUE(x.dim() >= 1, op, ": x is a scalar, but must be [R, ...], with a row for each token");
  TORCH_CHECK_VALUE(holds(num_tokens.sym_ge(0)), op, ": num_tokens is ", num_tokens, ", but cannot be negative");
}

void check_group_size(const char* op, int64_t given, int actual) {
  TORCH_CHECK_VALUE(given == actual, op, ": group_size is ", given, ", but the group has ", actual, " ranks");
}

void check_gather_covers(const char* op, int64_t local_rows, int64_t num_tokens, int group_size) {
  TORCH_CHECK_VALUE(num_tokens <= local_rows * group_size, op, ": num_tokens is ", num_tokens, ", but ", group_size,
                    " ranks of ", local_rows, " rows hold only ", local_rows * group_size);
}

void check_shard_sizes(Op op, at::IntArrayRef shard_sizes, int64_t own, int rank, int group_size) {
  const char* dimension = gathers(op) ? "N" : "K";
  TORCH_CHECK_VALUE(std::ssize(shard_sizes) == group_size && std::ranges::min(shard_sizes) >= 0, name_of(op),
                    ": shard_sizes is ", shard_sizes, ", but must list ", dimension, " for each of the ", group_size,
                    " ranks");
  TORCH_CHECK_VALUE(shard_sizes[rank] == own, name_of(op), ": shard_sizes is ", shard_sizes, ", but ", dimension,
                    " is ", own, " on rank ", rank);
}

}  // namespace flashcomm
