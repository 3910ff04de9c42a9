// Lets pytest drive the installed C++ interface on real gloo and HCCL groups, which only Python can make here.
#include <flashcomm/flashcomm.h>
#include <torch/library.h>

#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

namespace {

using at::Tensor;
using Optional = const std::optional<Tensor>&;

std::vector<flashcomm::Communicator> communicators;
std::vector<flashcomm::FC1Context> contexts;

// With a device, the communicator gets only the group's back end for it.
int64_t new_communicator(const std::string& group_name, std::optional<at::Device> bare) {
  const auto group = c10d::resolve_process_group(group_name);
  bare ? communicators.emplace_back(*group->getBackend(bare->type())) : communicators.emplace_back(group);
  return std::ssize(communicators) - 1;
}

std::string warmup(int64_t handle) {
  communicators.at(handle).warmup();
  return communicators.at(handle).backend_name();
}

Tensor call(int64_t handle, const std::string& op, const Tensor& x, Optional maybe_w, int64_t num_tokens, int64_t align,
            Optional bias, Optional x_scale, Optional w_scale, std::optional<at::ScalarType> out_dtype,
            at::IntArrayRef shard_sizes, const std::string& fusion, const std::string& comm_mode) {
  const flashcomm::Communicator& group = communicators.at(handle);
  const auto plain = [](Optional tensor) { return tensor.value_or(Tensor()); };
  const Tensor w = plain(maybe_w);
  const flashcomm::MmOptions options{plain(bias),       plain(x_scale), plain(w_scale), out_dtype,
                                     shard_sizes.vec(), fusion,         comm_mode};
  if (op == "mm_all_reduce") return flashcomm::mm_all_reduce(x, w, group, options);
  if (op == "mm_reduce_scatter") return flashcomm::mm_reduce_scatter(x, w, group, options, align);
  if (op == "all_gather_mm") return flashcomm::all_gather_mm(x, w, group, num_tokens, options);
  if (op == "all_reduce") return flashcomm::all_reduce(x, group);
  if (op == "reduce_scatter") return flashcomm::reduce_scatter(x, group, align);
  return flashcomm::all_gather(x, group, num_tokens);
}

void all_reduce_in_place(int64_t handle, const Tensor& x) {
  flashcomm::all_reduce_(x, communicators.at(handle));
}

// `tensors` are the op's positional arguments.
std::tuple<Tensor, Tensor> call_norm(int64_t handle, const std::string& op, const std::vector<Tensor>& tensors,
                                     double eps, Optional bias, const std::string& fusion) {
  const flashcomm::Communicator& group = communicators.at(handle);
  const Tensor &x = tensors.at(0), &residual = tensors.at(tensors.size() - 2), &weight = tensors.back();
  const flashcomm::MmOptions options{.bias = bias.value_or(Tensor()), .fusion = fusion};
  const flashcomm::NormResult result =
      op == "add_rms_norm" ? flashcomm::add_rms_norm(x, residual, weight, eps)
      : op == "all_reduce_norm"
          ? flashcomm::all_reduce_norm(x, residual, weight, group, eps)
          : flashcomm::mm_all_reduce_norm(x, tensors.at(1), residual, weight, group, eps, options);
  return {result.normed, result.residual};
}

// The config comes from the environment. Returns a handle, the reason, the shape, and the numbers in their order.
std::tuple<int64_t, std::string, std::vector<int64_t>, std::vector<int64_t>> build_context(
    int64_t handle, at::IntArrayRef tokens, bool is_prefill, int64_t dp_size, int64_t cp_size,
    std::optional<at::Device> device) {
  const auto& ctx = contexts.emplace_back(
      flashcomm::build_context(tokens, communicators.at(handle),
                               {.is_prefill = is_prefill, .dp_size = dp_size, .cp_size = cp_size, .device = device}));
  return {
      std::ssize(contexts) - 1,
      ctx.reason,
      ctx.shape,
      {ctx.enabled, ctx.rank, ctx.size, ctx.align, ctx.num_tokens, ctx.padded_tokens, ctx.local_tokens, ctx.pad_size}};
}

template <Tensor (*kHelper)(const Tensor&, const flashcomm::FC1Context&)>
Tensor with_context(const Tensor& x, int64_t handle) {
  return kHelper(x, contexts.at(handle));
}

}  // namespace

TORCH_LIBRARY(probe, library) {
  library.def("new_communicator", &new_communicator);
  library.def("warmup", &warmup);
  library.def(
      "call(int handle, str op, Tensor x, Tensor? w=None, *, int num_tokens=0, int align=1, Tensor? bias=None, "
      "Tensor? x_scale=None, Tensor? w_scale=None, ScalarType? out_dtype=None, int[] shard_sizes=[], "
      "str fusion=\"auto\", str comm_mode=\"auto\") -> Tensor",
      &call);
  library.def("all_reduce_(int handle, Tensor(a!) x) -> ()", &all_reduce_in_place);
  library.def(
      "call_norm(int handle, str op, Tensor[] tensors, *, float eps, Tensor? bias=None, str fusion=\"auto\") -> "
      "(Tensor, Tensor)",
      &call_norm);
  library.def(
      "build_context(int handle, int[] tokens, *, bool is_prefill=True, int dp_size=1, int cp_size=1, "
      "Device? device=None) -> (int, str, int[], int[])",
      &build_context);
  library.def("pad_sequence", &with_context<flashcomm::pad_sequence>);
  library.def("shard_sequence", &with_context<flashcomm::shard_sequence>);
  library.def("gather_sequence", &with_context<flashcomm::gather_sequence>);
}
