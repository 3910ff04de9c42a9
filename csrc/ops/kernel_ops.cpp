// The steps of a decoder layer that have no op of their own, so that `flashcomm check` can try each on a device.
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include "compute/halves.h"
#include "compute/norm.h"
#include "ops/ops.h"

namespace flashcomm {
namespace {

using at::Tensor;
using Optional = const std::optional<Tensor>&;

// What was normed, and the result. With `quantize` that is int8, and the scales of its rows follow.
std::vector<Tensor> norm_step(const Tensor& x, const Tensor& weight, Optional residual, double offset, Optional bias,
                              bool quantize, Optional input_scale, Optional input_offset) {
  constexpr double kEps = 1e-6;
  check_add_rms_norm(x, {residual.value_or(x), weight, kEps});
  const c10::DeviceGuard on_device(x.device());
  const InputRange range{input_scale.value_or(Tensor()), input_offset.value_or(Tensor())};
  const Normed normed =
      local_norm(x, {residual.value_or(Tensor()), weight, kEps, offset}, {bias.value_or(Tensor()), quantize, range});
  if (quantize) return {normed.residual, normed.values, normed.scale};
  return {normed.residual, normed.values};
}

Tensor gate_step(const Tensor& x) {
  check_summand("gate", x);
  const c10::DeviceGuard on_device(x.device());
  return local_gate(x.contiguous());
}

Tensor rotate_step(const Tensor& x, const Tensor& cos, const Tensor& sin) {
  const c10::DeviceGuard on_device(x.device());
  return rotate_on_device(x, cos, sin);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(flashcomm, library) {
  library.def(
      "_norm(Tensor x, Tensor weight, Tensor? residual=None, float offset=0., Tensor? bias=None, bool quantize=False, "
      "Tensor? input_scale=None, Tensor? input_offset=None) -> Tensor[]",
      &norm_step);
  library.def("_gate(Tensor x) -> Tensor", &gate_step);
  library.def("_rotate(Tensor x, Tensor cos, Tensor sin) -> Tensor", &rotate_step);
}

}  // namespace flashcomm
