// The private ops of the fast route: a pre-norm decoder layer in three calls, or on the CPU a run of them in one.
//
// On an accelerator, one kernel adds a block's sum to the residual, norms it and quantises it. So there a caller may
// ask a block for its sum alone, call `_add_norm`, and hand the next block its input already normed. Only
// such a caller is served a norm with a bias, or static W8A8: a block's `input_scale` is that of its second matmul.
//
// They make the same collective calls as the layers of the general route, so ranks need not agree on a route.
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/sigmoid.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include "comm/group/registry.h"
#include "compute/cpu.h"
#include "compute/halves.h"
#include "compute/local_mm.h"
#include "compute/norm.h"
#include "decoder/heads.h"
#include "decoder/kv_cache.h"
#include "ops/ops.h"

namespace flashcomm::fast {
namespace {

using at::Tensor;
using std::string_view;
using Optional = const std::optional<Tensor>&;

// A parallel linear layer: its [out, in] weight, which has scales if it is int8, and every rank's share of the split.
struct Linear {
  const Tensor& weight;
  Optional bias;
  Optional scale;
  at::IntArrayRef shard_sizes;
  InputRange range = {};
};

// How a pass communicates. `fc1` is empty, or its token count and alignment. With no group, a rank is alone.
struct Comm {
  string_view group;
  string_view fusion;
  string_view comm_mode;
  string_view wire;
  at::IntArrayRef fc1;
  bool deferred = false;  // a block returns only its sum, still on its way, for `finish_block`
};

#define LINEAR_SCHEMA(name) "Tensor " name ", Tensor? " name "_bias, Tensor? " name "_scale, int[] " name "_sizes, "
#define LINEAR(name) const Tensor &name, Optional name##_bias, Optional name##_scale, at::IntArrayRef name##_sizes
#define NORM_SCHEMA "Tensor norm, float eps, float offset, "
#define NORMED_SCHEMA "Tensor? normed=None, Tensor? normed_scale=None"
#define RANGE_SCHEMA "Tensor? input_scale=None, Tensor? input_offset=None"
#define RANGE_PARAMETERS Optional input_scale = {}, Optional input_offset = {}
#define COMM_SCHEMA "str group_name, str fusion, str comm_mode, str wire, int[] fc1"
#define COMM_PARAMETERS \
  string_view group, string_view fusion, string_view comm_mode, string_view wire, at::IntArrayRef fc1

InputRange range_of(Optional scale, Optional offset) {
  return scale && offset ? InputRange{*scale, *offset} : InputRange();
}

// A matmul's input, and the type of its result.
struct Input {
  Tensor values;
  at::ScalarType type;
  std::optional<Tensor> scale = {};  // if the values are int8 already
};

// x @ weight.T + bias: by `op` among the ranks, or on this rank alone.
Tensor multiply(Input x, const Linear& linear, const Comm& comm, std::optional<Op> op) {
  if (linear.scale && !x.scale) std::tie(x.values, x.scale) = quantize(x.values, linear.range);
  const Tensor& weight = linear.weight;
  TORCH_CHECK_VALUE(weight.dim() == 2, "a projection's weight must be a matrix");
  const Tensor w = weight.is_cpu()
                       ? cpu::alias(weight, {weight.size(1), weight.size(0)}, {weight.stride(1), weight.stride(0)})
                       : weight.t();
  const MmArguments args{x.values,           w,           linear.bias,   x.scale, linear.scale, x.type,
                         linear.shard_sizes, comm.fusion, comm.comm_mode};
  if (!op || comm.group.empty()) {
    check_mm("linear", args);
    return local_mm(ops::operands_of(args));
  }
  ops::Rows rows{.group_size = std::ssize(linear.shard_sizes), .wire = comm.wire, .deferred = comm.deferred};
  if (*op == Op::kAllGatherMm) rows.num_tokens = comm.fc1[0];
  if (*op == Op::kMmReduceScatter) rows.align = comm.fc1[1];
  Tensor out;
  with_group(comm.group, x.values.device(), [&](Group& group) { out = ops::run_mm(group, *op, args, rows); });
  return out;
}

// Holds while an op runs. ATen's and the vendor's ops then use x's device, and keep nothing for autograd.
struct OpScope {
  explicit OpScope(const Tensor& x) {
    if (!x.is_cpu()) on_device.reset_device(x.device());
  }

  c10::OptionalDeviceGuard on_device;
  at::AutoDispatchBelowADInplaceOrView below_autograd;
};

void check_norm_fits(const Tensor& x, const Tensor& norm) {
  TORCH_CHECK_VALUE(x.device() == norm.device() && x.scalar_type() == norm.scalar_type() && x.dim() > 0 &&
                        norm.sizes().equals({x.size(-1)}),
                    "the hidden states are ", x.sizes(), ", which does not fit a norm of ", norm.sizes());
}

void check_sum_fits(const Tensor& residual, const Tensor& sum) {
  TORCH_CHECK_VALUE(sum.numel() == residual.numel() && sum.size(-1) == residual.size(-1), "the block gave ",
                    sum.sizes(), ", which does not fit hidden states of ", residual.sizes());
}

// On an accelerator: x + sum, its norm, and the scale of each row of that if it is to be int8.
std::tuple<Tensor, Tensor, std::optional<Tensor>> add_norm(const Tensor& x, Optional sum, const Tensor& norm,
                                                           double eps, double offset, Optional bias, bool quantize,
                                                           RANGE_PARAMETERS) {
  const OpScope scope(x);
  check_norm_fits(x, norm);
  if (sum) check_sum_fits(x, *sum);
  const auto as_rows = [&](const Tensor& any) { return any.reshape({-1, x.size(-1)}); };
  const NormOptions options{offset, bias ? bias->to(x.scalar_type()) : Tensor(), quantize,
                            range_of(input_scale, input_offset)};
  const Normed normed = norm_on_device(as_rows(x), {sum ? as_rows(*sum) : Tensor(), norm, eps}, options);
  return {normed.residual.view(x.sizes()), normed.values.view(x.sizes()),
          quantize ? std::optional(normed.scale) : std::nullopt};
}

Tensor checked_rms_norm(const Tensor& x, const Tensor& norm, double eps, double offset) {
  if (!x.is_cpu()) return std::get<1>(add_norm(x, {}, norm, eps, offset, {}, false));
  check_norm_fits(x, norm);
  return cpu::rms_norm(x, norm, static_cast<float>(eps), static_cast<float>(offset));
}

// The norm at the start of a block, with its result if the caller has that from `add_norm`.
struct InputNorm {
  const Tensor& weight;
  double eps;
  double offset;
  Optional result;
  Optional result_scale;
};

// The start of a block: the norm of the residual stream, and a column-parallel matmul for all tokens.
Tensor enter(const Tensor& x, const InputNorm& norm, const Linear& linear, const Comm& comm) {
  const Tensor normed = norm.result ? *norm.result : checked_rms_norm(x, norm.weight, norm.eps, norm.offset);
  const int64_t hidden = x.size(-1), tokens = x.numel() / hidden;
  const Tensor rows = x.is_cpu() ? cpu::alias(normed, {tokens, hidden}, {hidden, 1}) : normed.view({tokens, hidden});
  return multiply({rows, x.scalar_type(), norm.result_scale}, linear, comm,
                  comm.fc1.empty() ? std::nullopt : std::optional(Op::kAllGatherMm));
}

// residual + sum, in the sum's memory.
Tensor add_residual(const Tensor& residual, const Tensor& sum) {
  check_sum_fits(residual, sum);
  if (!sum.is_cpu()) return sum.view(residual.sizes()).add_(residual);
  const Tensor dense = residual.contiguous();
  cpu::sum({.first_part = {dense.const_data_ptr(), sum.size(1), cpu::dtype_of(dense)},
            .parts = 2,
            .out = cpu::output_of(sum),
            .rows = sum.size(0),
            .cols = sum.size(1),
            .own_part = 1,
            .own = cpu::input_of(sum)});
  return cpu::alias(sum, dense.sizes(), dense.strides());
}

// The end of a block: a row-parallel matmul, its sum over the ranks, and the residual if it `adds`.
Tensor leave(const Tensor& residual, const Tensor& inner, const Linear& linear, const Comm& comm, bool adds) {
  const Tensor sum =
      multiply({inner, inner.scalar_type()}, linear, comm, comm.fc1.empty() ? Op::kMmAllReduce : Op::kMmReduceScatter);
  return comm.deferred || !adds ? sum : add_residual(residual, sum);
}

// What a deferred block would have returned.
Tensor finish_block(const Tensor& residual, const Tensor& sum, string_view name) {
  const OpScope scope(sum);
  with_group(name, sum.device(), [&](Group& group) { group.finish(sum); });
  return add_residual(residual, sum);
}

bool is_cache_of(const Tensor& past, at::IntArrayRef sizes, at::ScalarType type) {
  return past.is_cpu() && past.scalar_type() == type && past.dim() == 4 && past.size(0) == sizes[0] &&
         past.size(1) == sizes[1] && past.size(3) == sizes[3];
}

// Returns the queries, keys, values and the projection that they came from. The keys and values follow any past ones.
// `layout` has the fields of a HeadLayout.
std::tuple<Tensor, Tensor, Tensor, Tensor> attention_inputs(const Tensor& x, const Tensor& cos, const Tensor& sin,
                                                            Optional past_keys, Optional past_values, int64_t batch,
                                                            at::IntArrayRef layout, Optional q_norm, Optional k_norm,
                                                            double head_eps, const Tensor& norm, double eps,
                                                            double offset, LINEAR(qkv), COMM_PARAMETERS,
                                                            Optional normed = {}, Optional normed_scale = {}) {
  const OpScope scope(x);
  const Tensor projected = enter(x, {norm, eps, offset, normed, normed_scale}, {qkv, qkv_bias, qkv_scale, qkv_sizes},
                                 {group, fusion, comm_mode, wire, fc1});
  const HeadLayout heads{layout.at(0), layout.at(1), layout.at(2), layout.at(3) != 0};
  const HeadNorms norms{q_norm.value_or(Tensor()), k_norm.value_or(Tensor()), static_cast<float>(head_eps),
                        static_cast<float>(offset)};
  if (!x.is_cpu()) {
    TORCH_CHECK_VALUE(!past_keys && !past_values, "only a cache on the CPU is continued here");
    const Heads out = split_heads_on_device(projected, batch, heads, norms, cos, sin);
    return {out.query, out.keys, out.values, projected};
  }
  const int64_t length = projected.size(0) / batch;
  const auto with_past = [&](Optional past) {
    const std::array sizes{batch, heads.kv_heads, length, heads.width};
    if (!past) return cpu::empty(sizes, x.scalar_type());
    TORCH_CHECK_VALUE(is_cache_of(*past, sizes, x.scalar_type()), "the cache holds ", past->sizes(), " of ",
                      past->scalar_type(), ", which cannot be continued by ", at::IntArrayRef(sizes), " of ",
                      x.scalar_type());
    return extend_cache(*past, length);
  };
  const Heads out{cpu::empty({batch, heads.heads, length, heads.width}, x.scalar_type()), with_past(past_keys),
                  with_past(past_values)};
  split_heads(projected, heads, norms, cos, sin, out);
  return {out.query, out.keys, out.values, projected};
}

// `gated` is the projection, if each query in it is followed by a gate for the head's output.
Tensor attention_output(const Tensor& x, const Tensor& query, const Tensor& keys, const Tensor& values, Optional gated,
                        Optional mask, double scale, at::IntArrayRef served, LINEAR(o), COMM_PARAMETERS,
                        bool deferred = false, bool adds = true, RANGE_PARAMETERS) {
  const OpScope scope(x);
  Tensor mixed = attend({query, keys, values}, mask, scale, served);
  if (gated) {
    const int64_t rows = mixed.size(0), heads = query.size(1), width = query.size(3);
    const Tensor gates = gated->narrow(1, 0, 2 * heads * width).view({rows, heads, 2, width}).select(2, 1);
    mixed = at::sigmoid(gates).reshape(mixed.sizes()).mul_(mixed);
  }
  return leave(x, mixed, {o, o_bias, o_scale, o_sizes, range_of(input_scale, input_offset)},
               {group, fusion, comm_mode, wire, fc1, deferred}, adds);
}

Tensor gated_mlp(const Tensor& x, const Tensor& norm, double eps, double offset, LINEAR(gate_up), LINEAR(down),
                 COMM_PARAMETERS, bool deferred = false, bool adds = true, Optional normed = {},
                 Optional normed_scale = {}, RANGE_PARAMETERS) {
  const OpScope scope(x);
  const Comm comm{group, fusion, comm_mode, wire, fc1, deferred};
  const Tensor both =
      enter(x, {norm, eps, offset, normed, normed_scale}, {gate_up, gate_up_bias, gate_up_scale, gate_up_sizes}, comm);
  return leave(x, local_swiglu(both), {down, down_bias, down_scale, down_sizes, range_of(input_scale, input_offset)},
               comm, adds);
}

// What `decoder_layers` is given for each layer.
enum LayerTensor {
  kKeys,
  kValues,
  kQNorm,
  kKNorm,
  kNorm,
  kQkv,
  kO = kQkv + 3,
  kMlpNorm = kO + 3,
  kGateUp,
  kDown = kGateUp + 3,
  kTensors = kDown + 3
};
enum LayerSetting { kHeadEps, kEps, kScale, kMlpEps, kSettings };

// The three ops above for each of several layers of one shape. Returns the hidden states, and then each layer's keys
// and values. `shard_sizes` has those of the four projections, one after another.
// It does nothing, and returns nothing, if a cache would have to move: all the old ones would be held until the end.
std::vector<Tensor> decoder_layers(const Tensor& x, const Tensor& cos, const Tensor& sin, Optional mask, int64_t batch,
                                   const c10::List<std::optional<Tensor>>& tensors, at::ArrayRef<double> settings,
                                   double offset, at::IntArrayRef layout, at::IntArrayRef served,
                                   at::IntArrayRef shard_sizes, COMM_PARAMETERS) {
  const size_t layers = tensors.size() / kTensors, ranks = shard_sizes.size() / 4;
  TORCH_INTERNAL_ASSERT(tensors.size() == layers * kTensors && settings.size() == layers * kSettings);
  for (size_t layer = 0; layer < layers; ++layer) {
    for (const size_t past : {kKeys, kValues}) {
      if (!has_room(tensors.get(layer * kTensors + past).value_or(Tensor()), cos.size(1))) return {};
    }
  }
  std::vector<Tensor> results{x};
  for (size_t layer = 0; layer < layers; ++layer) {
    std::array<std::optional<Tensor>, kTensors> own;
    for (size_t i = 0; i < own.size(); ++i) own[i] = tensors.get(layer * kTensors + i);
    const auto required = [&](int index) { return own.at(index).value_or(Tensor()); };
    const auto setting = settings.slice(layer * kSettings);
#define PROJECTION(first, number) \
  required(first), own[(first) + 1], own[(first) + 2], shard_sizes.slice((number) * ranks, ranks)
    const auto [query, keys, values, projected] = attention_inputs(
        results[0], cos, sin, own[kKeys], own[kValues], batch, layout, own[kQNorm], own[kKNorm], setting[kHeadEps],
        required(kNorm), setting[kEps], offset, PROJECTION(kQkv, 0), group, fusion, comm_mode, wire, fc1);
    const Tensor attended =
        attention_output(results[0], query, keys, values, layout.at(3) != 0 ? std::optional(projected) : std::nullopt,
                         mask, setting[kScale], served, PROJECTION(kO, 1), group, fusion, comm_mode, wire, fc1);
    results[0] = gated_mlp(attended, required(kMlpNorm), setting[kMlpEps], offset, PROJECTION(kGateUp, 2),
                           PROJECTION(kDown, 3), group, fusion, comm_mode, wire, fc1);
#undef PROJECTION
    results.insert(results.end(), {keys, values});
  }
  return results;
}

void implement_block_ops(torch::Library& library) {
  library.impl("_attention_inputs", attention_inputs);
  library.impl("_attention_output", attention_output);
  library.impl("_rms_norm", checked_rms_norm);
  library.impl("_gated_mlp", gated_mlp);
  library.impl("_finish_block", finish_block);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(flashcomm, library) {
  library.def(
      "_attention_inputs(Tensor x, Tensor cos, Tensor sin, Tensor? past_keys, Tensor? past_values, int batch, "
      "int[] layout, Tensor? q_norm, Tensor? k_norm, float head_eps, " NORM_SCHEMA LINEAR_SCHEMA("qkv") COMM_SCHEMA
      ", " NORMED_SCHEMA ") -> (Tensor, Tensor, Tensor, Tensor)");
  library.def(
      "_attention_output(Tensor x, Tensor query, Tensor keys, Tensor values, Tensor? gated, Tensor? mask, "
      "float scale, int[] served, " LINEAR_SCHEMA("o") COMM_SCHEMA
      ", bool deferred=False, bool adds=True, " RANGE_SCHEMA ") -> Tensor");
  library.def(
      "_decoder_layers(Tensor x, Tensor cos, Tensor sin, Tensor? mask, int batch, Tensor?[] tensors, float[] settings, "
      "float offset, int[] layout, int[] served, int[] shard_sizes, " COMM_SCHEMA ") -> Tensor[]");
  library.def("_rms_norm(Tensor x, Tensor norm, float eps, float offset) -> Tensor");
  library.def("_gated_mlp(Tensor x, " NORM_SCHEMA LINEAR_SCHEMA("gate_up") LINEAR_SCHEMA("down") COMM_SCHEMA
              ", bool deferred=False, bool adds=True, " NORMED_SCHEMA ", " RANGE_SCHEMA ") -> Tensor");
  library.def("_add_norm(Tensor x, Tensor? sum, " NORM_SCHEMA "Tensor? bias, bool quantize, " RANGE_SCHEMA
              ") -> (Tensor, Tensor, Tensor?)");
  library.def("_finish_block(Tensor x, Tensor sum, str group_name) -> Tensor");
}

TORCH_LIBRARY_IMPL(flashcomm, CPU, library) {
  implement_block_ops(library);
  library.impl("_decoder_layers", decoder_layers);
}

TORCH_LIBRARY_IMPL(flashcomm, PrivateUse1, library) {
  implement_block_ops(library);
  library.impl("_add_norm", add_norm);
}

// The fast route steps aside for an input that requires a gradient.
TORCH_LIBRARY_IMPL(flashcomm, Autograd, library) {
  for (const char* name : {"_attention_inputs", "_attention_output", "_decoder_layers", "_rms_norm", "_gated_mlp",
                           "_add_norm", "_finish_block"}) {
    library.impl(name, torch::CppFunction::makeFallthrough());
  }
}

}  // namespace flashcomm::fast
