// Private CPU ops that each replace a chain of small ATen ops in a decoder layer. In decode, the chains' overhead costs
// nearly as much as the matmuls. On meta tensors each gives only the shape of its result.
#include <ATen/Dispatch.h>
#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/silu.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/library.h>

#include "compute/cpu.h"

namespace flashcomm {
namespace {

using at::Tensor;

bool are_alike_on_cpu(const Tensor& a, const Tensor& b) {
  return a.is_cpu() && b.is_cpu() && a.scalar_type() == b.scalar_type();
}

Tensor rms_norm(const Tensor& x, const Tensor& weight, double epsilon, double offset) {
  if (x.is_meta()) return at::empty_symint(x.sym_sizes(), x.options());
  TORCH_CHECK_VALUE(are_alike_on_cpu(x, weight) && x.dim() > 0 && weight.sizes().equals({x.size(-1)}),
                    "rms_norm: x is ", x.sizes(), " and weight is ", weight.sizes(),
                    "; they must be CPU tensors of one type and row length");
  return cpu::rms_norm(x, weight, static_cast<float>(epsilon), static_cast<float>(offset));
}

// silu(gate) * up, where each row of x is a gate and then an up.
Tensor gate(const Tensor& x) {
  if (x.is_meta()) return at::empty_symint(x.slice_symint(-1, 0, x.sym_size(-1) / 2).sym_sizes(), x.options());
  const int64_t half = x.size(-1) / 2;
  const Tensor gates = x.slice(-1, 0, half);
  Tensor out = cpu::empty(gates.sizes(), x.scalar_type());
  return at::silu_out(out, gates).mul_(x.slice(-1, half));
}

template <typename T>
void rotate_row(const T* __restrict x, const T* __restrict cos, const T* __restrict sin, int64_t half, int64_t width,
                T* __restrict out) {
  for (int64_t i = 0; i < half; ++i) {
    const auto low = static_cast<float>(x[i]), high = static_cast<float>(x[half + i]);
    out[i] = low * static_cast<float>(cos[i]) - high * static_cast<float>(sin[i]);
    out[half + i] = high * static_cast<float>(cos[half + i]) + low * static_cast<float>(sin[half + i]);
  }
  std::copy(x + 2 * half, x + width, out + 2 * half);
}

// Rotary position embedding of x, [batch, heads, length, width], by cos and sin, [batch or 1, length, at most width].
Tensor rotate(const Tensor& x, const Tensor& cos, const Tensor& sin) {
  if (x.is_meta()) return at::empty_symint(x.sym_sizes(), x.options());
  TORCH_CHECK_VALUE(are_alike_on_cpu(x, cos) && are_alike_on_cpu(x, sin) && x.dim() == 4 && cos.dim() == 3 &&
                        sin.sizes() == cos.sizes() && (cos.size(0) == 1 || cos.size(0) == x.size(0)) &&
                        cos.size(1) == x.size(2) && cos.size(2) <= x.size(3) && cos.size(2) % 2 == 0,
                    "the heads are ", x.sizes(), ", which does not fit position embeddings of ", cos.sizes());
  const Tensor in = x.stride(3) == 1 ? x : x.contiguous(), cosines = cos.contiguous(), sines = sin.contiguous();
  Tensor out = cpu::empty(x.sizes(), x.scalar_type());
  const int64_t heads = x.size(1), length = x.size(2), width = x.size(3), rotated = cos.size(2), batches = cos.size(0);
  const at::IntArrayRef strides = in.strides();
  AT_DISPATCH_FLOATING_TYPES_AND2(at::kBFloat16, at::kHalf, x.scalar_type(), "rotate", [&] {
    const auto *from = in.const_data_ptr<scalar_t>(), *c = cosines.const_data_ptr<scalar_t>(),
               *s = sines.const_data_ptr<scalar_t>();
    auto* to = out.mutable_data_ptr<scalar_t>();
    at::parallel_for(0, x.size(0) * heads * length, 512, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        const int64_t position = row % length, head = row / length % heads, batch = row / length / heads;
        const int64_t angle = (batch % batches * length + position) * rotated;
        rotate_row(from + batch * strides[0] + head * strides[1] + position * strides[2], c + angle, s + angle,
                   rotated / 2, width, to + row * width);
      }
    });
  });
  return out;
}

void implement_pointwise_ops(torch::Library& library) {
  library.impl("_rms_norm", rms_norm);
  library.impl("_gate", gate);
  library.impl("_rotate", rotate);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(flashcomm, library) {
  library.def("_rms_norm(Tensor x, Tensor weight, float epsilon, float offset) -> Tensor");
  library.def("_gate(Tensor x) -> Tensor");
  library.def("_rotate(Tensor x, Tensor cos, Tensor sin) -> Tensor");
}

TORCH_LIBRARY_IMPL(flashcomm, CPU, library) {
  implement_pointwise_ops(library);
}

TORCH_LIBRARY_IMPL(flashcomm, Meta, library) {
  implement_pointwise_ops(library);
}

TORCH_LIBRARY_IMPL(flashcomm, Autograd, library) {
  for (const char* name : {"_rms_norm", "_gate", "_rotate"}) {
    library.impl(name, torch::autograd::autogradNotImplementedFallback());
  }
}

}  // namespace flashcomm
