// The private ops of the layers that talk to no other rank. On meta tensors each gives only the shape of its result.
#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/library.h>

#include "compute/experts.h"
#include "compute/grouped_mm.h"
#include "compute/local_mm.h"
#include "ops/ops.h"

namespace flashcomm {
namespace {

using at::Tensor;
using Optional = const std::optional<Tensor>&;

Tensor checked_local_mm(const Tensor& x, const Tensor& w, Optional bias, Optional x_scale, Optional w_scale,
                        std::optional<at::ScalarType> out_dtype) {
  const MmArguments args{x, w, bias, x_scale, w_scale, out_dtype, {}, "auto", "auto"};
  const at::ScalarType type = check_mm("linear", args);
  if (x.is_meta()) return at::empty_symint({x.sym_size(0), w.sym_size(1)}, x.options().dtype(type));
  const c10::DeviceGuard on_device(x.device());
  return local_mm(ops::operands_of(args));
}

// Static with `scale` and `offset`, and otherwise dynamic.
std::tuple<Tensor, Tensor> checked_quantize(const Tensor& x, Optional scale, Optional offset) {
  check_summand("quantize", x);
  TORCH_CHECK_VALUE(scale.has_value() == offset.has_value(), "quantize: give both scale and offset, or neither");
  if (x.is_meta()) {
    return {at::empty_symint(x.sym_sizes(), x.options().dtype(at::kChar)),
            at::empty_symint({x.sym_size(0)}, x.options().dtype(at::kFloat))};
  }
  const c10::DeviceGuard on_device(x.device());
  return quantize(x, {scale.value_or(Tensor()), offset.value_or(Tensor())});
}

// A local W8A8 matmul of a floating x, which saves decode a trip through Python.
Tensor quantize_and_mm(const Tensor& x, const Tensor& w, Optional bias, const Tensor& w_scale) {
  const auto [values, scale] = checked_quantize(x, {}, {});
  return checked_local_mm(values, w, bias, scale, w_scale, x.scalar_type());
}

Tensor checked_experts(const Tensor& x, Optional x_scale, const Tensor& choices, const Tensor& weights,
                       const Tensor& gate_up, Optional gate_up_scale, const Tensor& down, Optional down_scale,
                       int64_t first, at::ScalarType type, int64_t total) {
  if (x.is_meta()) return at::empty_symint(x.sym_sizes(), x.options().dtype(at::kFloat));
  const Experts experts{gate_up, gate_up_scale.value_or(Tensor()), down, down_scale.value_or(Tensor()), first, total};
  check_experts(experts, x, x_scale.value_or(Tensor()), choices, weights);
  const c10::DeviceGuard on_device(x.device());
  return run_experts(experts, {x, x_scale.value_or(Tensor()), choices, weights}, type);
}

Tensor checked_grouped_mm(const Tensor& x, Optional x_scale, const Tensor& groups, const Tensor& w, Optional w_scale,
                          Optional sum_bias, at::ScalarType type) {
  if (x.is_meta()) return at::empty_symint({x.sym_size(0), w.sym_size(1)}, x.options().dtype(type));
  TORCH_CHECK_VALUE(x.dim() == 2 && w.dim() == 3 && x.size(1) == w.size(2) && x.scalar_type() == w.scalar_type(),
                    "experts: x is ", x.scalar_type(), " ", x.sizes(), " and the weights are ", w.scalar_type(), " ",
                    w.sizes(), ", but they must be [rows, in] and [experts, out, in], of one type");
  const c10::DeviceGuard on_device(x.device());
  return grouped_mm({x, x_scale.value_or(Tensor()), groups, w, w_scale.value_or(Tensor()), sum_bias.value_or(Tensor())},
                    type);
}

void implement_local_ops(torch::Library& library) {
  library.impl("_local_mm", checked_local_mm);
  library.impl("_quantize", checked_quantize);
  library.impl("_quantize_mm", quantize_and_mm);
  library.impl("_experts", checked_experts);
  library.impl("_grouped_mm", checked_grouped_mm);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(flashcomm, library) {
  library.def(
      "_local_mm(Tensor x, Tensor w, Tensor? bias=None, Tensor? x_scale=None, Tensor? w_scale=None, "
      "ScalarType? out_dtype=None) -> Tensor");
  library.def("_quantize_mm(Tensor x, Tensor w, Tensor? bias, Tensor w_scale) -> Tensor");
  library.def("_quantize(Tensor x, Tensor? scale=None, Tensor? offset=None) -> (Tensor, Tensor)");
  library.def(
      "_experts(Tensor x, Tensor? x_scale, Tensor choices, Tensor weights, Tensor gate_up, Tensor? gate_up_scale, "
      "Tensor down, Tensor? down_scale, int first, ScalarType dtype, int total=0) -> Tensor");
  library.def(
      "_grouped_mm(Tensor x, Tensor? x_scale, Tensor groups, Tensor w, Tensor? w_scale, Tensor? sum_bias, "
      "ScalarType dtype) -> Tensor");
}

TORCH_LIBRARY_IMPL(flashcomm, CompositeExplicitAutograd, library) {
  implement_local_ops(library);
}

TORCH_LIBRARY_IMPL(flashcomm, Meta, library) {
  implement_local_ops(library);
}

TORCH_LIBRARY_IMPL(flashcomm, Autograd, library) {
  for (const char* name : {"_local_mm", "_quantize", "_quantize_mm", "_experts", "_grouped_mm"}) {
    library.impl(name, torch::autograd::autogradNotImplementedFallback());
  }
}

}  // namespace flashcomm
