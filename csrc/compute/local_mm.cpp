#include "compute/local_mm.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/mm.h>

#include "compute/cpu.h"
#include "compute/device_kernels.h"

namespace flashcomm {
namespace {

// Zeroes the rows of `padded` from `rows` on, and returns those before.
at::Tensor zero_past(const at::Tensor& padded, int64_t rows) {
  if (rows == padded.size(0)) return padded;
  padded.slice(0, rows).zero_();
  return padded.slice(0, 0, rows);
}

// For devices and shapes that have no int8 matmul.
at::Tensor dequantized_mm(const Operands& operands) {
  return at::mm(operands.x.to(at::kFloat), operands.w.to(at::kFloat)) * operands.x_scale.unsqueeze(1) *
         operands.w_scale;
}

// On an accelerator, as a new tensor.
at::Tensor quantized_mm(const Operands& operands) {
  const DeviceKernels* device = device_kernels(operands.x.device().type());
  const bool is_native = device != nullptr && device->takes_int8_mm(operands);
  at::Tensor out = is_native ? device->int8_mm(operands) : dequantized_mm(operands).to(operands.out_type());
  return operands.bias.defined() ? out.add_(operands.bias) : out;
}

}  // namespace

at::Tensor new_tensor(at::IntArrayRef sizes, const at::TensorOptions& options) {
  return options.device().is_cpu() ? cpu::empty(sizes, options.dtype().toScalarType()) : at::empty(sizes, options);
}

void local_mm(const Operands& operands, const Tile& tile, at::Tensor out) {
  if (out.is_cpu()) return cpu::matmul(operands, tile, cpu::output_of(out));
  if (out.numel() == 0) return;
  const Operands part = operands.of_tile(tile);
  if (part.quantized()) {
    out.copy_(quantized_mm(part));
  } else if (part.bias.defined()) {
    at::addmm_out(out, part.bias, part.x, part.w);
  } else {
    at::mm_out(out, part.x, part.w);
  }
}

std::tuple<at::Tensor, at::Tensor> quantize(const at::Tensor& x) {
  if (x.is_cpu()) return cpu::quantize(x);
  if (x.numel() == 0) return {x.to(at::kChar), x.new_zeros({x.size(0)}, at::kFloat)};
  const DeviceKernels* device = device_kernels(x.device().type());
  if (device != nullptr && device->takes_quantize(x)) return device->quantize(x);
  const at::Tensor wide = x.to(at::kFloat), scale = wide.abs().amax(1) / 127;
  const at::Tensor steps = wide / scale.masked_fill(scale == 0, 1).unsqueeze(1);
  return {steps.round().clamp(-127, 127).to(at::kChar, false, false, at::MemoryFormat::Contiguous), scale};
}

std::tuple<at::Tensor, at::Tensor> quantize(const at::Tensor& x, const InputRange& range) {
  if (!range.defined()) return quantize(x);
  const at::Tensor ones = x.new_ones({x.size(0)}, at::kFloat);
  if (x.numel() == 0) return {x.to(at::kChar), ones};
  if (auto values = try_kernel(x.device(), &DeviceKernels::quantize_statically, x, range)) return {*values, ones};
  return {(x.to(at::kFloat) / range.scale + range.offset).round().clamp(-128, 127).to(at::kChar), ones};
}

at::Tensor padded_mm(const Operands& operands, int64_t padded_rows, int64_t col, int64_t cols) {
  const int64_t rows = operands.x.size(0);
  if (!operands.x.is_cpu() && operands.quantized() && padded_rows == rows && rows * cols > 0) {
    return quantized_mm(operands.of_tile({0, rows, col, cols}));
  }
  at::Tensor out = new_tensor({padded_rows, cols}, operands.out_options());
  local_mm(operands, {0, rows, col, cols}, zero_past(out, rows));
  return out;
}

at::Tensor pad_rows(const at::Tensor& x, int64_t rows) {
  if (rows == x.size(0)) return x.contiguous();
  at::Tensor padded = new_tensor({rows, x.size(1)}, x.options());
  zero_past(padded, x.size(0)).copy_(x);
  return padded;
}

}  // namespace flashcomm
