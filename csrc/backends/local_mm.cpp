#include "backends/local_mm.h"

#include <ATen/ops/addmm.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/mm.h>

#include "backends/cpu.h"

namespace flashcomm {
namespace {

// Zeroes the rows of `padded` from `rows` on, and returns those before.
at::Tensor zero_past(const at::Tensor& padded, int64_t rows) {
  if (rows == padded.size(0)) return padded;
  padded.slice(0, rows).zero_();
  return padded.slice(0, 0, rows);
}

}  // namespace

at::Tensor new_tensor(at::IntArrayRef sizes, const at::TensorOptions& options) {
  return options.device().is_cpu() ? cpu::empty(sizes, options.dtype().toScalarType()) : at::empty(sizes, options);
}

void local_mm(const Operands& operands, const Tile& tile, at::Tensor out) {
  if (out.is_cpu()) return cpu::matmul(operands, tile, cpu::output_of(out));
  if (out.numel() == 0) return;
  const at::Tensor x = operands.x.narrow(0, tile.row, tile.rows), w = operands.w.narrow(1, tile.col, tile.cols);
  if (operands.bias.defined()) {
    at::addmm_out(out, operands.bias.narrow(0, tile.col, tile.cols), x, w);
  } else {
    at::mm_out(out, x, w);
  }
}

at::Tensor padded_mm(const Operands& operands, int64_t padded_rows, int64_t col, int64_t cols) {
  const int64_t rows = operands.x.size(0);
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
