// Which matmul runs on the CPU: one of our kernels, or ATen's.
#include <ATen/Parallel.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/mm.h>

#include <algorithm>

#include "compute/cpu.h"
#include "compute/packed_matmul.h"
#include "weights/format.h"

namespace flashcomm::cpu {
namespace {

// Below this, waking a second thread costs more than it saves.
constexpr int64_t kProductsPerThread = int64_t{1} << 16;
// The side of the panels in which 16-bit operands are widened for ATen.
constexpr int64_t kPanel = 512;

at::ScalarType scalar_type_of(Dtype dtype) {
  return dtype == Dtype::kFloat32 ? at::kFloat : dtype == Dtype::kBFloat16 ? at::kBFloat16 : at::kHalf;
}

// Our kernels do not pack the weight, so they win at least until ATen's packing pays for itself.
bool is_ours_faster(Dtype dtype, int64_t rows) {
  const Format& format = format_of(dtype);
  if (!format.aten_multiplies || kernels::panels_match_aten(dtype)) return true;
  return rows <= (dtype == Dtype::kFloat32 ? 64 : kernels::has_native_matmul(dtype) ? format.few_rows : 192);
}

bool needs_no_widening(Dtype dtype) {
  return dtype == Dtype::kFloat32 || (dtype == Dtype::kBFloat16 && kernels::best().multiplies_bfloat16);
}

kernels::Matmul tile_of(kernels::Matmul args, const Tile& tile) {
  args.x = args.x.from(tile.row, 0);
  args.weight = args.weight.from(tile.col, 0);
  if (args.bias != nullptr) args.bias = static_cast<const char*>(args.bias) + tile.col * size_of(args.out.dtype);
  if (args.x_scale != nullptr) args.x_scale += tile.row, args.w_scale += tile.col;
  args.m = tile.rows;
  args.n = tile.cols;
  return args;
}

kernels::Matmul part_of(const kernels::Matmul& args, const Tile& tile) {
  kernels::Matmul part = tile_of(args, tile);
  part.out = args.out.from(tile.row, tile.col);
  return part;
}

void multiply_few_rows(const kernels::Matmul& args) {
  const auto kernel = kernels::best().*format_of(args.weight.dtype).for_few_rows;
  const int64_t grain = ceil_div(kProductsPerThread, std::max<int64_t>(args.m * args.k, 1));
  at::parallel_for(0, args.n, grain, [&](int64_t begin, int64_t end) {
    kernel(part_of(args, {0, args.m, begin, end - begin}), scratch(kernels::dot_scratch_bytes(args.m, args.k)));
  });
}

// Each thread transposes the rows that it multiplies, so threads share out the rows first, and then their columns.
void multiply_many_rows(const kernels::Matmul& args) {
  const int64_t most = needs_no_widening(args.x.dtype) ? kernels::kPanelRows / 2 : kernels::kPanelRows;
  const int64_t height = even_piece(args.m, most, 16), blocks = ceil_div(args.n, kernels::kPanelCols);
  const int64_t grain = ceil_div(kProductsPerThread, std::max<int64_t>(height * kernels::kPanelCols * args.k, 1));
  at::parallel_for(0, ceil_div(args.m, height) * blocks, grain, [&](int64_t begin, int64_t end) {
    void* memory = scratch(kernels::panel_scratch_bytes(args.k));
    for (int64_t count = 0; begin < end; begin += count) {
      count = std::min(end - begin, blocks - begin % blocks);
      const int64_t row = begin / blocks * height, col = begin % blocks * kernels::kPanelCols;
      const Tile tile{row, std::min(height, args.m - row), col, std::min(count * kernels::kPanelCols, args.n - col)};
      (kernels::best().*format_of(args.weight.dtype).for_many_rows)(part_of(args, tile), memory);
    }
  });
}

void kernel_matmul(const kernels::Matmul& args) {
  args.m <= format_of(args.weight.dtype).few_rows ? multiply_few_rows(args) : multiply_many_rows(args);
}

// The columns of x and the rows of w are adjacent.
void kernel_matmul(const Operands& operands, const Tile& tile, kernels::Output out) {
  const at::Tensor& w = operands.w;
  const kernels::Matmul args = tile_of({.x = input_of(operands.x),
                                        .weight = {w.const_data_ptr(), w.stride(1), dtype_of(w)},
                                        .bias = element_of(operands.bias),
                                        .out = out,
                                        .k = w.size(0),
                                        .x_scale = static_cast<const float*>(element_of(operands.x_scale)),
                                        .w_scale = static_cast<const float*>(element_of(operands.w_scale))},
                                       tile);
  kernel_matmul(args);
}

void aten_matmul(const at::Tensor& x, const at::Tensor& w, const void* bias, kernels::Output out) {
  const int64_t rows = x.size(0), cols = w.size(1);
  const bool in_place = dtype_of(x) == out.dtype;
  at::Tensor product = in_place ? at::from_blob(out.data, {rows, cols}, {out.stride, 1}, scalar_type_of(out.dtype))
                                : empty({rows, cols}, x.scalar_type());
  if (in_place && bias != nullptr) {  // which is added before the rounding
    at::addmm_out(product, at::from_blob(const_cast<void*>(bias), {cols}, x.scalar_type()), x, w);
    return;
  }
  at::mm_out(product, x, w);
  if (!in_place) sum({.first_part = input_of(product), .bias = bias, .out = out, .rows = rows, .cols = cols});
}

// A 16-bit matrix as fp32. With adjacent columns it takes our kernel, and memory that has no page faults to come.
at::Tensor widen(const at::Tensor& matrix) {
  if (matrix.stride(1) != 1) return matrix.to(at::kFloat);
  at::Tensor wide = empty(matrix.sizes(), at::kFloat);
  sum({.first_part = input_of(matrix), .out = output_of(wide), .rows = matrix.size(0), .cols = matrix.size(1)});
  return wide;
}

// Without native instructions, ATen's 16-bit matmul is eight times slower than its fp32 one.
void widened_matmul(const at::Tensor& x, const at::Tensor& w, const void* bias, kernels::Output out) {
  const int64_t height = even_piece(x.size(0), 2 * kPanel), width = even_piece(w.size(1), kPanel, 16);
  for (int64_t row = 0; row < x.size(0); row += height) {
    const at::Tensor x_panel = widen(x.slice(0, row, row + height));
    for (int64_t col = 0; col < w.size(1); col += width) {
      const void* bias_part = bias != nullptr ? static_cast<const char*>(bias) + col * size_of(out.dtype) : nullptr;
      aten_matmul(x_panel, widen(w.slice(1, col, col + width).t()).t(), bias_part, out.from(row, col));
    }
  }
}

void best_aten_matmul(const at::Tensor& x, const at::Tensor& w, const void* bias, kernels::Output out) {
  const Dtype dtype = dtype_of(x);
  // ATen's float16 matmul would overflow where an fp32 result has room.
  const bool may_overflow = dtype == Dtype::kFloat16 && out.dtype != dtype;
  const bool native = dtype == Dtype::kFloat32 || (kernels::has_native_matmul(dtype) && !may_overflow);
  (native ? aten_matmul : widened_matmul)(x, w, bias, out);
}

}  // namespace

void matmul(const Operands& operands, const Tile& tile, kernels::Output out) {
  if (tile.rows == 0 || tile.cols == 0) return;
  if (is_packed(operands.w)) {
    const at::Tensor &w = operands.w, x = with_dense_rows(operands.x);
    const void* bias = element_of(operands.bias, tile.col);
    return packed_matmul({input_of(x).from(tile.row, 0), {}, bias, out, tile.rows, tile.cols, x.size(1)},
                         {w.const_data_ptr(), w.numel(), w.size(1)}, tile.col);
  }
  const Dtype dtype = dtype_of(operands.x);
  const bool is_linear = operands.w.stride(0) == 1;
  // ATen's int8 matmul is far slower than its fp32 one on most CPUs, so ours is worth a copy of the weight.
  const bool is_ours = (is_linear || operands.quantized()) && is_ours_faster(dtype, tile.rows);
  if (is_ours && is_linear && operands.x.stride(1) == 1) return kernel_matmul(operands, tile, out);

  Operands part = operands.of_tile(tile);
  if (is_ours) {
    part.x = with_dense_rows(part.x);
    part.w = with_dense_rows(part.w.t()).t();
    return kernel_matmul(part, {0, tile.rows, 0, tile.cols}, out);
  }
  best_aten_matmul(part.x, part.w, element_of(part.bias), out);
}

void matmul(const kernels::Matmul& args) {
  if (args.m == 0 || args.n == 0) return;
  if (args.weight.dtype == Dtype::kPacked) {
    return packed_matmul(args, {args.weight.data, args.n * args.weight.stride, args.n}, 0);
  }
  // ATen would round a result that is wanted wider than its operands.
  if (args.out.dtype != args.x.dtype || is_ours_faster(args.weight.dtype, args.m)) return kernel_matmul(args);
  const auto tensor_of = [&](const kernels::Input& in, int64_t rows) {
    return at::from_blob(const_cast<void*>(in.data), {rows, args.k}, {in.stride, 1}, scalar_type_of(in.dtype));
  };
  best_aten_matmul(tensor_of(args.x, args.m), tensor_of(args.weight, args.n).t(), args.bias, args.out);
}

}  // namespace flashcomm::cpu
