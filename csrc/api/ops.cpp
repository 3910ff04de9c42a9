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

// These calls bypass the dispatcher, so they make the checks that it would.
Group& admit(Op op, const Communicator& communicator, const Tensor& x, const Tensor& w, const MmOptions& options) {
  CommunicatorState& state = CommunicatorState::of(communicator);
  try {
    TORCH_CHECK_VALUE(x.defined() && w.defined(), name_of(op), ": ", x.defined() ? "w" : "x", " is undefined");
    for (const Tensor* input : {&x, &w, &options.bias, &options.x_scale, &options.w_scale}) {
      TORCH_CHECK_VALUE(!(input->defined() && input->requires_grad() && at::GradMode::is_enabled()), name_of(op),
                        ": an input requires a gradient, but flashcomm is for inference; use c10::InferenceMode");
    }
    return state.group_for(x.device());
  } catch (const c10::ValueError&) {
    state.skip();
    throw;
  }
}

Tensor collective(Op op, const Tensor& x, const Communicator& communicator, int64_t align, int64_t num_tokens) {
  Group& group = admit(op, communicator, x, x, {});
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  return ops::run_collective(group, op, x, {group.size(), align, num_tokens});
}

Tensor mm(Op op, const Tensor& x, const Tensor& w, const Communicator& communicator, const MmOptions& options,
          int64_t align, int64_t num_tokens) {
  Group& group = admit(op, communicator, x, w, options);
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const auto bias = if_defined(options.bias), x_scale = if_defined(options.x_scale),
             w_scale = if_defined(options.w_scale);
  const auto sizes = options.shard_sizes.empty() ? at::OptionalIntArrayRef() : options.shard_sizes;
  const MmArguments args{x, w, bias, x_scale, w_scale, options.out_dtype, sizes, options.fusion, options.comm_mode};
  return ops::run_mm(group, op, args, {group.size(), align, num_tokens});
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

Tensor all_reduce(const Tensor& x, const Communicator& group) {
  return collective(Op::kAllReduce, x, group, 1, 0);
}

Tensor reduce_scatter(const Tensor& x, const Communicator& group, int64_t align) {
  return collective(Op::kReduceScatter, x, group, align, 0);
}

Tensor all_gather(const Tensor& x, const Communicator& group, int64_t num_tokens) {
  return collective(Op::kAllGather, x, group, 1, num_tokens);
}

}  // namespace flashcomm
