#include "backends/cpu.h"

#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/mm.h>

#include <cstring>

namespace flashcomm::cpu {
namespace {

// Below these, waking a second thread costs more than it saves.
constexpr int64_t kElementsPerThread = int64_t{1} << 15;
constexpr int64_t kProductsPerThread = int64_t{1} << 16;

// The side of the panels in which 16-bit operands are widened for ATen.
constexpr int64_t kPanel = 512;

at::ScalarType scalar_type_of(Dtype dtype) {
  return dtype == Dtype::kFloat32 ? at::kFloat : dtype == Dtype::kBFloat16 ? at::kBFloat16 : at::kHalf;
}

// Our kernel reads the weight once and packs nothing, so it wins until ATen's packing pays for itself.
int64_t most_kernel_rows(Dtype dtype) {
  return dtype == Dtype::kFloat32 || kernels::has_native_matmul(dtype) ? 48 : 96;
}

void kernel_matmul(const Operands& operands, const Tile& tile, kernels::Output out) {
  const at::Tensor& w = operands.w;
  const int64_t depth = w.size(0);
  at::Tensor x = operands.x;
  int64_t first_row = tile.row;
  if (x.stride(1) != 1) {
    x = x.narrow(0, tile.row, tile.rows).contiguous();
    first_row = 0;
  }
  kernels::Input rows = input_of(x).from(first_row, 0);
  at::Tensor widened;
  if (rows.dtype != Dtype::kFloat32) {
    widened = empty({tile.rows, depth}, at::kFloat);
    sum({.first_part = rows, .out = output_of(widened), .rows = tile.rows, .cols = depth});
    rows = input_of(widened);
  }

  const kernels::Input weight{w.const_data_ptr(), w.stride(1), dtype_of(w)};
  const int64_t grain = ceil_div(kProductsPerThread, std::max<int64_t>(tile.rows * depth, 1));
  at::parallel_for(0, tile.cols, grain, [&](int64_t begin, int64_t end) {
    kernels::best().matmul({.x = rows,
                            .weight = weight.from(tile.col + begin, 0),
                            .bias = element_of(operands.bias, tile.col + begin),
                            .out = out.from(0, begin),
                            .m = tile.rows,
                            .n = end - begin,
                            .k = depth});
  });
}

void aten_matmul(const at::Tensor& x, const at::Tensor& w, const void* bias, kernels::Output out) {
  const int64_t rows = x.size(0), cols = w.size(1);
  const bool in_place = dtype_of(x) == out.dtype;
  at::Tensor product = in_place ? at::from_blob(out.data, {rows, cols}, {out.stride, 1}, scalar_type_of(out.dtype))
                                : empty({rows, cols}, x.scalar_type());
  at::mm_out(product, x, w);
  if (!in_place || bias != nullptr) {
    sum({.first_part = input_of(product), .bias = bias, .out = out, .rows = rows, .cols = cols});
  }
}

// Without native instructions, ATen's 16-bit matmul is eight times slower than its fp32 one.
void widened_matmul(const at::Tensor& x, const at::Tensor& w, const void* bias, kernels::Output out) {
  const int64_t height = even_piece(x.size(0), 2 * kPanel), width = even_piece(w.size(1), kPanel, 16);
  for (int64_t row = 0; row < x.size(0); row += height) {
    const at::Tensor x_panel = x.slice(0, row, row + height).to(at::kFloat);
    for (int64_t col = 0; col < w.size(1); col += width) {
      const void* bias_part = bias != nullptr ? static_cast<const char*>(bias) + col * size_of(out.dtype) : nullptr;
      aten_matmul(x_panel, w.slice(1, col, col + width).to(at::kFloat), bias_part, out.from(row, col));
    }
  }
}

}  // namespace

Dtype dtype_of(const at::Tensor& tensor) {
  switch (tensor.scalar_type()) {
    case at::kBFloat16:
      return Dtype::kBFloat16;
    case at::kHalf:
      return Dtype::kFloat16;
    default:
      TORCH_INTERNAL_ASSERT(tensor.scalar_type() == at::kFloat);
      return Dtype::kFloat32;
  }
}

at::Tensor empty(at::IntArrayRef sizes, at::ScalarType type) {
  return at::Tensor(at::detail::empty_cpu(sizes, type));
}

kernels::Input input_of(const at::Tensor& matrix) {
  return {matrix.const_data_ptr(), matrix.stride(0), dtype_of(matrix)};
}

kernels::Output output_of(const at::Tensor& matrix) {
  return {matrix.mutable_data_ptr(), matrix.stride(0), dtype_of(matrix)};
}

const void* element_of(const at::Tensor& vector, int64_t index) {
  return vector.defined() ? static_cast<const char*>(vector.const_data_ptr()) + index * vector.element_size() : nullptr;
}

void sum(const kernels::Sum& args) {
  const int64_t grain = ceil_div(kElementsPerThread, std::max<int64_t>(args.cols, 1));
  at::parallel_for(0, args.rows, grain, [&](int64_t begin, int64_t end) {
    kernels::Sum part = args;
    part.first_part = args.first_part.from(begin, 0);
    part.out = args.out.from(begin, 0);
    part.rows = end - begin;
    kernels::best().sum(part);
  });
}

void copy(void* to, const void* from, int64_t bytes) {
  at::parallel_for(0, bytes, 4 * kElementsPerThread, [&](int64_t begin, int64_t end) {
    std::memcpy(static_cast<char*>(to) + begin, static_cast<const char*>(from) + begin, end - begin);
  });
}

void matmul(const Operands& operands, const Tile& tile, kernels::Output out) {
  if (tile.rows == 0 || tile.cols == 0) return;
  const Dtype dtype = dtype_of(operands.x);
  if (operands.w.stride(0) == 1 && tile.rows <= most_kernel_rows(dtype)) return kernel_matmul(operands, tile, out);

  const at::Tensor x = operands.x.narrow(0, tile.row, tile.rows), w = operands.w.narrow(1, tile.col, tile.cols);
  const void* bias = element_of(operands.bias, tile.col);
  if (dtype == Dtype::kFloat32 || kernels::has_native_matmul(dtype)) return aten_matmul(x, w, bias, out);
  widened_matmul(x, w, bias, out);
}

}  // namespace flashcomm::cpu
