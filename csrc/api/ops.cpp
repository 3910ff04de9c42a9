#include "flashcomm/ops.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/grad_mode.h>

#include "api/communicator_state.h"
#include "ops/ops.h"

namespace flashcomm {
namespace {

using at::Tensor;

std::optional<Tensor> if_defined(const Tensor& tensor) {
  return tensor.defined() ? std::optional(tensor) : std::nullopt;
}

struct NamedInput {
  const char* name;
  const Tensor& tensor;
};

// These calls bypass the dispatcher, so they make the checks that it would.
void check_inputs(const char* op, std::initializer_list<NamedInput> required, const MmOptions* options = nullptr) {
  const auto check_no_gradient = [op](const Tensor& input) {
    TORCH_CHECK_VALUE(!(input.defined() && input.requires_grad() && at::GradMode::is_enabled()), op,
                      ": an input requires a gradient, but flashcomm is for inference; use c10::InferenceMode");
  };
  for (const auto& [name, tensor] : required) {
    TORCH_CHECK_VALUE(tensor.defined(), op, ": ", name, " is undefined");
    check_no_gradient(tensor);
  }
  if (options == nullptr) return;
  for (const Tensor* input : {&options->bias, &options->x_scale, &options->w_scale}) check_no_gradient(*input);
}

// The group for the device of the first input, once the inputs have passed those checks.
Group& checked_group(Op op, const Communicator& communicator, std::initializer_list<NamedInput> required,
                     const MmOptions* options = nullptr) {
  CommunicatorState& state = CommunicatorState::of(communicator);
  try {
    check_inputs(name_of(op), required, options);
    return state.group_for(required.begin()->tensor.device());
  } catch (const c10::ValueError& error) {
    state.skip(error.msg());
    throw;
  }
}

// Calls `run` with the arguments as the ops take them.
template <typename Run>
auto with_mm_arguments(const Tensor& x, const Tensor& w, const MmOptions& options, const Run& run) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const auto bias = if_defined(options.bias), x_scale = if_defined(options.x_scale),
             w_scale = if_defined(options.w_scale);
  const auto sizes = options.shard_sizes.empty() ? at::OptionalIntArrayRef() : options.shard_sizes;
  return run(MmArguments{x, w, bias, x_scale, w_scale, options.out_dtype, sizes, options.fusion, options.comm_mode});
}

Tensor collective(Op op, const Tensor& x, const Communicator& communicator, ops::Rows rows) {
  Group& group = checked_group(op, communicator, {{"x", x}});
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  rows.group_size = group.size();
  return ops::run_collective(group, op, x, rows);
}

Tensor mm(Op op, const Tensor& x, const Tensor& w, const Communicator& communicator, const MmOptions& options,
          int64_t align, int64_t num_tokens) {
  Group& group = checked_group(op, communicator, {{"x", x}, {"w", w}}, &options);
  return with_mm_arguments(x, w, options, [&](const MmArguments& args) {
    return ops::run_mm(group, op, args, {group.size(), align, num_tokens, options.wire});
  });
}

NormResult as_norm_result(Results results) {
  return {std::move(results.out), std::move(results.residual)};
}

}  // namespace

Tensor mm_all_reduce(const Tensor& x, const Tensor& w, const Communicator& group, const MmOptions& options) {
  return mm(Op::kMmAllReduce, x, w, group, options, 1, 0);
}

Tensor mm_reduce_scatter(const Tensor& x, const Tensor& w, const Communicator& group, const MmOptions& options,
                         int64_t align) {
  return mm(Op::kMmReduceScatter, x, w, group, options, align, 0);
}

Tensor all_gather_mm(const Tensor& x, const Tensor& w, const Communicator& group, int64_t num_tokens,
                     const MmOptions& options) {
  return mm(Op::kAllGatherMm, x, w, group, options, 1, num_tokens);
}

Tensor all_reduce(const Tensor& x, const Communicator& group, std::string_view wire) {
  return collective(Op::kAllReduce, x, group, {.wire = wire});
}

Tensor reduce_scatter(const Tensor& x, const Communicator& group, int64_t align, std::string_view wire) {
  return collective(Op::kReduceScatter, x, group, {.align = align, .wire = wire});
}

Tensor all_gather(const Tensor& x, const Communicator& group, int64_t num_tokens) {
  return collective(Op::kAllGather, x, group, {.num_tokens = num_tokens});
}

void all_reduce_(const Tensor& x, const Communicator& group, std::string_view wire) {
  Group& checked = checked_group(Op::kAllReduceInPlace, group, {{"x", x}});
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  ops::run_all_reduce_in_place(checked, x, {.wire = wire});
}

NormResult all_reduce_norm(const Tensor& x, const Tensor& residual, const Tensor& weight, const Communicator& group,
                           double eps, std::string_view wire) {
  Group& checked = checked_group(Op::kAllReduceNorm, group, {{"x", x}, {"residual", residual}, {"weight", weight}});
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  return as_norm_result(ops::run_all_reduce_norm(checked, x, {residual, weight, eps}, {.wire = wire}));
}

NormResult mm_all_reduce_norm(const Tensor& x, const Tensor& w, const Tensor& residual, const Tensor& weight,
                              const Communicator& group, double eps, const MmOptions& options) {
  Group& checked = checked_group(Op::kMmAllReduceNorm, group,
                                 {{"x", x}, {"w", w}, {"residual", residual}, {"weight", weight}}, &options);
  return with_mm_arguments(x, w, options, [&](const MmArguments& args) {
    return as_norm_result(ops::run_mm_all_reduce_norm(checked, args, {residual, weight, eps}, {.wire = options.wire}));
  });
}

NormResult add_rms_norm(const Tensor& x, const Tensor& residual, const Tensor& weight, double eps) {
  check_inputs("add_rms_norm", {{"x", x}, {"residual", residual}, {"weight", weight}});
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  return as_norm_result(ops::run_add_rms_norm(x, {residual, weight, eps}));
}

}  // namespace flashcomm
