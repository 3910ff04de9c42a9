// Private ops for an engine that replays one compiled graph at every token count, as vLLM does.
//
// Each op chooses FC1 or plain tensor parallelism by its own token count, and its results have the same shapes either
// way. So a sharded tensor is [..., N] like a whole one, but only this rank's rows hold values. A whole tensor may
// stand for a sharded one. As with vLLM's own collectives, only the flow of data orders these ops in a graph.
#include <ATen/ops/empty.h>
#include <ATen/record_function.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/library.h>

#include "comm/group/registry.h"
#include "compute/cpu.h"
#include "compute/local_mm.h"
#include "ops/ops.h"

namespace flashcomm::residual {
namespace {

using at::Tensor;
using std::string_view;
using Optional = const std::optional<Tensor>&;

const std::optional<Tensor> kNoTensor;

Tensor as_matrix(const Tensor& x) {
  TORCH_CHECK_VALUE(x.dim() >= 2, "activations are ", x.sym_sizes(), ", but must be [..., N], with a row a token");
  return x.dim() == 2 ? x : x.flatten(0, -2);
}

Tensor with_leading_sizes(const Tensor& matrix, const Tensor& like) {
  if (like.dim() == 2) return matrix;
  std::vector<c10::SymInt> sizes = like.sym_sizes().vec();
  sizes.back() = matrix.sym_size(1);
  return matrix.view_symint(sizes).detach();
}

// Runs `body` under the name of the public op that it stands for, so that a profile shows which route was taken.
template <typename Body>
auto profiled(Op op, const Body& body) {
  at::RecordFunction record(at::RecordScope::FUNCTION);
  if (record.isActive()) record.before(c10::str("flashcomm::", name_of(op)));
  return body();
}

// The rows of one step, and which of them are this rank's under FC1.
class Step {
 public:
  Step(Group& group, int64_t tokens, int64_t min_tokens, int64_t align, string_view wire = "exact")
      : group_(group),
        rows_{.group_size = group.size(), .align = align, .num_tokens = tokens, .wire = wire, .norm_is_compared = true},
        sharded_(tokens >= min_tokens) {
    check_scatter("FC1", group.size(), align);
    local_ = rows_per_rank(tokens, group.size(), align);
    first_ = std::min(group.rank() * local_, tokens);
    real_ = real_rows(tokens, first_, local_);
  }

  bool sharded() const { return sharded_; }

  // This rank's rows of a [T, N], with their padding.
  Tensor take(const Tensor& x) const { return pad_rows(x.narrow(0, first_, real_), local_); }

  // The reverse: a [T, N] whose other rows are never written.
  Tensor place(const Tensor& own) const {
    Tensor out = new_tensor({rows_.num_tokens, own.size(1)}, own.options());
    if (real_ > 0) out.narrow(0, first_, real_).copy_(own.narrow(0, 0, real_));
    return out;
  }

  Tensor run(Op op, const Tensor& x) const {
    return profiled(op, [&] { return ops::run_collective(group_, op, x, rows_); });
  }

  Tensor run(Op op, const MmArguments& args) const {
    const at::DimVector sizes(group_.size(), args.w.size(gathers(op) ? 1 : 0));
    return profiled(op, [&] { return ops::run_mm(group_, op, with_shards(args, sizes), rows_); });
  }

  Results all_reduce_norm(const Tensor& x, const NormArguments& norm) const {
    return profiled(Op::kAllReduceNorm, [&] { return ops::run_all_reduce_norm(group_, x, norm, rows_); });
  }

  Results all_reduce_norm(const MmArguments& args, const NormArguments& norm) const {
    const at::DimVector sizes(group_.size(), args.w.size(0));
    return profiled(Op::kMmAllReduceNorm,
                    [&] { return ops::run_mm_all_reduce_norm(group_, with_shards(args, sizes), norm, rows_); });
  }

 private:
  // vLLM splits its layers evenly. To say so spares Ascend's ranks an exchange at each fused call.
  static MmArguments with_shards(MmArguments args, at::IntArrayRef sizes) {
    args.shard_sizes = sizes;
    return args;
  }

  Group& group_;
  ops::Rows rows_;
  bool sharded_;
  int64_t local_ = 0, first_ = 0, real_ = 0;
};

Tensor empty_rows(const Tensor& like, const c10::SymInt& width) {
  std::vector<c10::SymInt> sizes = like.sym_sizes().vec();
  sizes.back() = width;
  return at::empty_symint(sizes, like.options());
}

// Adds a block's output to the sharded residual, and takes the RMS norm, with `offset` added to its weight.
//
// The output is x if that is `summed`. Otherwise it is the sum over the ranks of x, or of x @ linear.T, plus the bias.
// The new residual is sharded. So is the norm, unless it is to be gathered.
std::tuple<Tensor, Tensor> sum_norm(const Tensor& x, Optional linear, Optional bias, const Tensor& residual,
                                    const Tensor& weight, double eps, double offset, bool summed, bool gather,
                                    string_view group_name, int64_t min_tokens, int64_t align, string_view fusion,
                                    string_view comm_mode, string_view wire) {
  TORCH_CHECK_VALUE(linear ? !summed : !bias, "_sum_norm: a bias needs a linear layer, whose result is not yet summed");
  const Tensor rows = as_matrix(x), stream = as_matrix(residual), w = linear ? linear->t() : Tensor();
  const c10::SymInt width = linear ? w.sym_size(1) : rows.sym_size(1);
  check_norm("_sum_norm", {stream, weight, eps}, x, {rows.sym_size(0), width}, x.scalar_type());
  if (x.is_meta()) return {empty_rows(residual, width), empty_rows(residual, width)};

  // Adding the offset to a 16-bit weight rounds it. vllm-ascend does that, but on the CPU vLLM adds it in fp32.
  const bool norms_again = offset != 0 && x.is_cpu();
  const Tensor factors = offset == 0 || norms_again ? weight : weight.add(offset);
  const MmArguments product{rows, w, bias, kNoTensor, kNoTensor, {}, {}, fusion, comm_mode};
  Results results;
  with_group(group_name, x.device(), [&](Group& group) {
    const Step step(group, rows.size(0), min_tokens, align, wire);
    if (step.sharded()) {
      const Tensor own = summed   ? step.take(rows)
                         : linear ? step.run(Op::kMmReduceScatter, product)
                                  : step.run(Op::kReduceScatter, rows);
      results = ops::run_add_rms_norm(own, {step.take(stream), factors, eps});
    } else {
      const NormArguments norm{stream, factors, eps};
      results = summed   ? ops::run_add_rms_norm(rows, norm)
                : linear ? step.all_reduce_norm(product, norm)
                         : step.all_reduce_norm(rows, norm);
    }
    if (norms_again) {
      results.out = cpu::rms_norm(results.residual, {.weight = weight, .eps = eps, .offset = offset});
    }
    if (!step.sharded()) return;
    results = {gather ? step.run(Op::kAllGather, results.out) : step.place(results.out), step.place(results.residual)};
  });
  return {with_leading_sizes(results.out, residual), with_leading_sizes(results.residual, residual)};
}

// All rows of a sharded x.
Tensor whole_rows(const Tensor& x, string_view group_name, int64_t min_tokens, int64_t align) {
  const Tensor rows = as_matrix(x);
  if (x.is_meta()) return empty_rows(x, x.sym_size(-1));
  Tensor out;
  with_group(group_name, x.device(), [&](Group& group) {
    const Step step(group, rows.size(0), min_tokens, align);
    out = step.sharded() ? step.run(Op::kAllGather, step.take(rows)) : rows.clone(at::MemoryFormat::Contiguous);
  });
  return with_leading_sizes(out, x);
}

// All rows of a sharded x, times linear.T, plus the bias.
Tensor whole_rows_mm(const Tensor& x, const Tensor& linear, Optional bias, string_view group_name, int64_t min_tokens,
                     int64_t align, string_view fusion, string_view comm_mode) {
  const Tensor rows = as_matrix(x), w = linear.t();
  const auto product = [&](const Tensor& input) {
    return MmArguments{input, w, bias, kNoTensor, kNoTensor, {}, {}, fusion, comm_mode};
  };
  check_mm("_whole_rows_mm", product(rows));
  if (x.is_meta()) return empty_rows(x, w.sym_size(1));
  Tensor out;
  with_group(group_name, x.device(), [&](Group& group) {
    const Step step(group, rows.size(0), min_tokens, align);
    out = step.sharded() ? step.run(Op::kAllGatherMm, product(step.take(rows)))
                         : local_mm(ops::operands_of(product(rows)));
  });
  return with_leading_sizes(out, x);
}

void implement_residual_ops(torch::Library& library) {
  library.impl("_sum_norm", sum_norm);
  library.impl("_whole_rows", whole_rows);
  library.impl("_whole_rows_mm", whole_rows_mm);
}

}  // namespace

#define STEP_SCHEMA "str group_name, int min_tokens, int align"

TORCH_LIBRARY_FRAGMENT(flashcomm, library) {
  library.def(
      "_sum_norm(Tensor x, Tensor? linear, Tensor? bias, Tensor residual, Tensor weight, float eps, float offset, "
      "bool summed, bool gather, " STEP_SCHEMA ", str fusion, str comm_mode, str wire) -> (Tensor, Tensor)");
  library.def("_whole_rows(Tensor x, " STEP_SCHEMA ") -> Tensor");
  library.def("_whole_rows_mm(Tensor x, Tensor linear, Tensor? bias, " STEP_SCHEMA
              ", str fusion, str comm_mode) -> Tensor");
}

TORCH_LIBRARY_IMPL(flashcomm, CompositeExplicitAutograd, library) {
  implement_residual_ops(library);
}

TORCH_LIBRARY_IMPL(flashcomm, Meta, library) {
  implement_residual_ops(library);
}

TORCH_LIBRARY_IMPL(flashcomm, Autograd, library) {
  for (const char* name : {"_sum_norm", "_whole_rows", "_whole_rows_mm"}) {
    library.impl(name, torch::autograd::autogradNotImplementedFallback());
  }
}

}  // namespace flashcomm::residual
