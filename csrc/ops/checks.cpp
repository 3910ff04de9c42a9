#include "ops/checks.h"

#include <ATen/MemoryOverlap.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <cmath>

#include "common/dtype.h"
#include "common/scalar_names.h"
#include "compute/packed_matmul.h"

namespace flashcomm {
namespace {

// Keeps group_size * align, and the padded row count, far from overflow.
constexpr int64_t kMaxFactor = int64_t{1} << 20;

bool holds(const c10::SymBool& condition) {
  return condition.expect_true(__FILE__, __LINE__);
}

bool is_summable(at::ScalarType type) {
  return type == at::kFloat || type == at::kBFloat16 || type == at::kHalf;
}

void check_dense(const char* op, const char* name, const at::Tensor& tensor) {
  TORCH_CHECK_TYPE(tensor.defined(), op, ": ", name, " is None, but must be a tensor");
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

void check_matrix(const char* op, const at::Tensor& x) {
  check_dense(op, "x", x);
  TORCH_CHECK_VALUE(x.dim() == 2, op, ": x is ", x.sym_sizes(),
                    " but must be 2-D, with a row for each token; flatten the leading dimensions");
}

// `w` is the transpose of a layer's packed weight.
void check_packed(const char* op, const at::Tensor& w, const at::Tensor& x) {
  check_companion(op, "w", w, x, at::kByte);
  TORCH_CHECK_VALUE(w.dim() == 2, op, ": w is ", w.sym_sizes(), ", but must be a matrix");
  if (w.is_meta() || w.size(1) == 0) return;
  const bool is_whole = w.stride(0) == 1 && (w.stride(1) == w.size(0) || w.size(1) == 1);
  cpu::check_runs_packed(w);
  const int64_t cols = packed::Weight(w.const_data_ptr(), is_whole ? w.numel() : 0, w.size(1)).cols();
  TORCH_CHECK_VALUE(cols == x.size(1), op, ": x is ", x.sizes(), ", but the packed w takes ", cols, " features");
}

// These two return the type of the result.
at::ScalarType check_floating(const char* op, const MmArguments& args) {
  const at::ScalarType type = args.x.scalar_type();
  TORCH_CHECK_TYPE(is_summable(type), op, ": x is ", name_of(type), ", but must be float32, bfloat16, float16 or int8");
  TORCH_CHECK_VALUE(!args.x_scale && !args.w_scale, op, ": x_scale and w_scale are for int8 x and w, but x is ",
                    name_of(type));
  TORCH_CHECK_TYPE(args.out_dtype.value_or(type) == type, op, ": out_dtype is ", name_of(args.out_dtype.value_or(type)),
                   ", but a ", name_of(type), " x gives a result of its own type");
  return type;
}

at::ScalarType check_int8(const char* op, const MmArguments& args) {
  const at::Tensor &x = args.x, x_scale = args.x_scale.value_or(at::Tensor()),
                   w_scale = args.w_scale.value_or(at::Tensor());
  TORCH_CHECK_VALUE(x_scale.defined() && w_scale.defined(), op, ": int8 x and w need both x_scale and w_scale");
  check_companion(op, "x_scale", x_scale, x, at::kFloat);
  check_vector(op, "x_scale", x_scale, x.sym_size(0), "row of x");
  check_companion(op, "w_scale", w_scale, x, at::kFloat);
  check_vector(op, "w_scale", w_scale, args.w.sym_size(1), "column of w");
  TORCH_CHECK_VALUE(holds(x.sym_size(1).sym_le(kMaxInt8Depth)), op, ": K is ", x.sym_size(1),
                    ", but int8 allows at most ", kMaxInt8Depth);
  const at::ScalarType type = args.out_dtype.value_or(at::kBFloat16);
  TORCH_CHECK_TYPE(is_summable(type), op, ": out_dtype is ", name_of(type),
                   ", but must be float32, bfloat16 or float16");
  return type;
}

}  // namespace

void check_summable(const char* op, const at::Tensor& x) {
  check_dense(op, "x", x);
  TORCH_CHECK_TYPE(is_summable(x.scalar_type()), op, ": x is ", name_of(x.scalar_type()),
                   ", but must be float32, bfloat16 or float16");
}

void check_summand(const char* op, const at::Tensor& x) {
  check_matrix(op, x);
  check_summable(op, x);
}

void check_in_place(const char* op, const at::Tensor& x) {
  check_summable(op, x);
  // The op returns nothing on which a backward pass could fail, so a gradient is refused at once.
  TORCH_CHECK_VALUE(!(x.requires_grad() && c10::GradMode::is_enabled()), op,
                    ": x requires a gradient, but flashcomm is for inference; use torch.no_grad() or inference mode");
  TORCH_CHECK_VALUE(at::has_internal_overlap(x) != at::MemOverlap::Yes, op,
                    ": elements of x share memory, as after expand(), so it cannot be written; clone it first");
}

void check_norm(const char* op, const NormArguments& norm, const at::Tensor& x, c10::SymIntArrayRef sizes,
                at::ScalarType type) {
  check_companion(op, "residual", norm.residual, x, type);
  const auto same_size = [](const c10::SymInt& a, const c10::SymInt& b) { return holds(a.sym_eq(b)); };
  const c10::SymIntArrayRef given = norm.residual.sym_sizes();
  TORCH_CHECK_VALUE(std::equal(given.begin(), given.end(), sizes.begin(), sizes.end(), same_size), op, ": residual is ",
                    given, " but must be ", sizes, ", the shape of what is added to it");
  check_companion(op, "weight", norm.weight, x, type);
  check_vector(op, "weight", norm.weight, sizes.back(), "column of residual");
  TORCH_CHECK_VALUE(std::isfinite(norm.eps) && norm.eps >= 0, op, ": eps is ", norm.eps,
                    ", but must be a finite number, 0 or more");
}

void check_add_rms_norm(const at::Tensor& x, const NormArguments& norm) {
  const char* op = "add_rms_norm";
  check_summable(op, x);
  TORCH_CHECK_VALUE(x.dim() >= 1, op, ": x is a scalar, but must be [..., N], with a row for each token");
  check_norm(op, norm, x, x.sym_sizes(), x.scalar_type());
}

at::ScalarType check_mm(const char* op, const MmArguments& args) {
  const at::Tensor &x = args.x, &w = args.w;
  check_matrix(op, x);
  if (w.defined() && cpu::is_packed(w) && is_summable(x.scalar_type())) {
    check_packed(op, w, x);
  } else {
    check_companion(op, "w", w, x, x.scalar_type());
    TORCH_CHECK_VALUE(w.dim() == 2 && holds(w.sym_size(0).sym_eq(x.sym_size(1))), op, ": x is ", x.sym_sizes(),
                      " but w is ", w.sym_sizes(), "; w must be [K, N], so pass weight.t() for an nn.Linear weight");
  }
  const at::ScalarType out_type = x.scalar_type() == at::kChar ? check_int8(op, args) : check_floating(op, args);
  if (args.bias) {
    check_companion(op, "bias", *args.bias, x, out_type);
    check_vector(op, "bias", *args.bias, w.sym_size(1), "column of w");
  }
  parse_fusion(args.fusion);
  parse_comm_mode(args.comm_mode);
  return out_type;
}

void check_scatter(const char* op, int64_t group_size, int64_t align) {
  TORCH_CHECK_VALUE(group_size >= 1 && group_size <= kMaxFactor, op, ": group_size is ", group_size,
                    ", but must be the number of ranks in the group");
  TORCH_CHECK_VALUE(align >= 1 && align <= kMaxFactor, op, ": align is ", align, ", but must be from 1 to ",
                    kMaxFactor);
}

void check_gather(const char* op, const at::Tensor& x, const c10::SymInt& num_tokens) {
  check_dense(op, "x", x);
  TORCH_CHECK_VALUE(x.dim() >= 1, op, ": x is a scalar, but must be [R, ...], with a row for each token");
  TORCH_CHECK_VALUE(holds(num_tokens.sym_ge(0)), op, ": num_tokens is ", num_tokens, ", but cannot be negative");
}

void check_experts(const Experts& experts, const at::Tensor& x, const at::Tensor& x_scale, const at::Tensor& choices,
                   const at::Tensor& weights) {
  const char* op = "ParallelMoE";
  const at::Tensor &gate_up = experts.gate_up, &down = experts.down;
  check_matrix(op, x);
  const bool is_packed = cpu::is_packed(down);  // and then each matmul checks its own width
  if (is_packed) cpu::check_runs_packed(down);
  check_companion(op, "gate_up", gate_up, x, is_packed ? at::kByte : x.scalar_type());
  check_companion(op, "down", down, x, is_packed ? at::kByte : x.scalar_type());
  TORCH_CHECK_VALUE(down.dim() == 3 && down.size(1) == x.size(1) &&
                        (is_packed ? gate_up.dim() == 3 && gate_up.size(0) == down.size(0)
                                   : gate_up.sizes().equals({down.size(0), 2 * down.size(2), x.size(1)})),
                    op, ": x is ", x.sizes(), ", which does not fit gate_up ", gate_up.sizes(), " and down ",
                    down.sizes());
  check_companion(op, "the router's choices", choices, x, at::kLong);
  TORCH_CHECK_VALUE(choices.dim() == 2 && choices.size(0) == x.size(0) && weights.sizes() == choices.sizes(), op,
                    ": the router gave weights ", weights.sizes(), " and choices ", choices.sizes(),
                    ", but both must be [", x.size(0), ", top_k]");
  const auto check_scale = [&](const char* name, const at::Tensor& scale, const at::Tensor& values) {
    TORCH_CHECK_VALUE(scale.defined() == (x.scalar_type() == at::kChar), op, ": ", name,
                      " goes with int8, and only int8");
    if (!scale.defined()) return;
    check_companion(op, name, scale, x, at::kFloat);
    TORCH_CHECK_VALUE(scale.sizes() == values.sizes().slice(0, values.dim() - 1) && scale.is_contiguous(), op, ": ",
                      name, " must be contiguous, with one value for each row");
  };
  check_scale("x_scale", x_scale, x);
  check_scale("gate_up_scale", experts.gate_up_scale, gate_up);
  check_scale("down_scale", experts.down_scale, down);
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
