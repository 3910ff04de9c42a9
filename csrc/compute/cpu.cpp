#include "compute/cpu.h"

#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/mm.h>

#include <algorithm>
#include <cstring>

#include "compute/block_cache.h"

namespace flashcomm::cpu {
namespace {

// Below these, waking a second thread costs more than it saves.
constexpr int64_t kElementsPerThread = int64_t{1} << 15;
constexpr int64_t kProductsPerThread = int64_t{1} << 16;

// The side of the panels in which 16-bit operands are widened for ATen.
constexpr int64_t kPanel = 512;
// The widened rows of an int8 x that are multiplied at a time; they should stay in the L2 cache.
constexpr int64_t kInt8PanelBytes = int64_t{256} << 10;
constexpr int64_t kMinInt8PanelRows = 32;

at::ScalarType scalar_type_of(Dtype dtype) {
  return dtype == Dtype::kFloat32 ? at::kFloat : dtype == Dtype::kBFloat16 ? at::kBFloat16 : at::kHalf;
}

int64_t rows_per_thread(int64_t cols) {
  return ceil_div(kElementsPerThread, std::max<int64_t>(cols, 1));
}

kernels::Sum tile_of(kernels::Sum sum, const Tile& tile) {
  sum.first_part = sum.first_part.from(tile.row, tile.col);
  if (sum.own.data != nullptr) sum.own = sum.own.from(tile.row, tile.col);
  if (sum.bias != nullptr) sum.bias = static_cast<const char*>(sum.bias) + tile.col * size_of(sum.out.dtype);
  sum.out = sum.out.from(tile.row, tile.col);
  sum.rows = tile.rows;
  sum.cols = tile.cols;
  return sum;
}

// Our kernel reads the weight once and packs nothing, so it wins until ATen's packing pays for itself.
int64_t max_kernel_rows(Dtype dtype) {
  if (dtype == Dtype::kFloat32) return 64;
  return kernels::has_native_matmul(dtype) ? 24 : 192;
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
  if (rows.dtype == Dtype::kInt8) {
    widened = empty({tile.rows, depth}, at::kShort);
    auto* to = static_cast<int16_t*>(widened.mutable_data_ptr());
    for (int64_t row = 0; row < tile.rows; ++row) {
      std::copy_n(static_cast<const int8_t*>(rows.from(row, 0).data), depth, to + row * depth);
    }
    rows = input_of(widened);
  } else if (rows.dtype != Dtype::kFloat32) {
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
                            .k = depth,
                            .x_scale = static_cast<const float*>(element_of(operands.x_scale, tile.row)),
                            .w_scale = static_cast<const float*>(element_of(operands.w_scale, tile.col + begin))});
  });
}

// ATen's int8 matmul is far slower than its fp32 one on most CPUs, so ours serves any number of rows.
void int8_matmul(Operands tile, kernels::Output out) {
  if (tile.w.stride(0) != 1) tile.w = tile.w.t().contiguous().t();
  const int64_t rows = tile.x.size(0), row_bytes = std::max<int64_t>(2 * tile.x.size(1), 1);
  const int64_t height = even_piece(rows, std::max<int64_t>(kInt8PanelBytes / row_bytes, kMinInt8PanelRows), 4);
  for (int64_t row = 0; row < rows; row += height) {
    kernel_matmul(tile, {row, std::min(height, rows - row), 0, tile.w.size(1)}, out.from(row, 0));
  }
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

}  // namespace

Dtype dtype_of(const at::Tensor& tensor) {
  switch (tensor.scalar_type()) {
    case at::kBFloat16:
      return Dtype::kBFloat16;
    case at::kHalf:
      return Dtype::kFloat16;
    case at::kChar:
      return Dtype::kInt8;
    case at::kShort:
      return Dtype::kInt16;
    default:
      TORCH_INTERNAL_ASSERT(tensor.scalar_type() == at::kFloat);
      return Dtype::kFloat32;
  }
}

at::Tensor empty(at::IntArrayRef sizes, at::ScalarType type) {
  return at::Tensor(
      at::detail::empty_generic(sizes, block_cache(), c10::DispatchKeySet(c10::DispatchKey::CPU), type, {}));
}

at::Tensor alias(const at::Tensor& tensor, at::IntArrayRef sizes, at::IntArrayRef strides) {
  at::Tensor view = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage(tensor.storage()), c10::DispatchKeySet(c10::DispatchKey::CPU), tensor.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, tensor.storage_offset());
  return view;
}

kernels::Input input_of(const at::Tensor& matrix) {
  return {matrix.const_data_ptr(), matrix.stride(0), dtype_of(matrix)};
}

kernels::Output output_of(const at::Tensor& matrix) {
  return {matrix.mutable_data_ptr(), matrix.stride(0), dtype_of(matrix)};
}

at::Tensor with_dense_rows(const at::Tensor& tensor) {
  return tensor.stride(-1) == 1 ? tensor : tensor.contiguous();
}

const void* element_of(const at::Tensor& vector, int64_t index) {
  return vector.defined() ? static_cast<const char*>(vector.const_data_ptr()) + index * vector.element_size() : nullptr;
}

void sum(const kernels::Sum& args) {
  if (args.rows == 1) {
    return at::parallel_for(0, args.cols, kElementsPerThread, [&](int64_t begin, int64_t end) {
      kernels::best().sum(tile_of(args, {0, 1, begin, end - begin}));
    });
  }
  at::parallel_for(0, args.rows, rows_per_thread(args.cols), [&](int64_t begin, int64_t end) {
    kernels::best().sum(tile_of(args, {begin, end - begin, 0, args.cols}));
  });
}

void sum_and_norm(const kernels::Sum& args, const kernels::AddNorm& norm) {
  at::parallel_for(0, args.rows, rows_per_thread(args.cols), [&](int64_t begin, int64_t end) {
    kernels::best().sum_and_norm(tile_of(args, {begin, end - begin, 0, args.cols}), norm.from(begin));
  });
}

void copy(void* to, const void* from, int64_t bytes) {
  at::parallel_for(0, bytes, 4 * kElementsPerThread, [&](int64_t begin, int64_t end) {
    std::memcpy(static_cast<char*>(to) + begin, static_cast<const char*>(from) + begin, end - begin);
  });
}

void matmul(const Operands& operands, const Tile& tile, kernels::Output out) {
  if (tile.rows == 0 || tile.cols == 0) return;
  if (operands.quantized()) {
    const bool is_one_panel = tile.rows <= kMinInt8PanelRows && operands.w.stride(0) == 1;
    return is_one_panel ? kernel_matmul(operands, tile, out) : int8_matmul(operands.of_tile(tile), out);
  }
  const Dtype dtype = dtype_of(operands.x);
  if (operands.w.stride(0) == 1 && tile.rows <= max_kernel_rows(dtype)) return kernel_matmul(operands, tile, out);

  const Operands part = operands.of_tile(tile);
  const bool native = dtype == Dtype::kFloat32 || kernels::has_native_matmul(dtype);
  (native ? aten_matmul : widened_matmul)(part.x, part.w, element_of(part.bias), out);
}

std::tuple<at::Tensor, at::Tensor> quantize(const at::Tensor& x) {
  const at::Tensor rows = with_dense_rows(x);
  const int64_t cols = x.size(1);
  const at::Tensor values = empty(x.sizes(), at::kChar), scales = empty({x.size(0)}, at::kFloat);
  const kernels::Input in = input_of(rows);
  auto* out = static_cast<int8_t*>(values.mutable_data_ptr());
  auto* scale = static_cast<float*>(scales.mutable_data_ptr());
  at::parallel_for(0, x.size(0), rows_per_thread(cols), [&](int64_t begin, int64_t end) {
    kernels::best().quantize({in.from(begin, 0), out + begin * cols, scale + begin, end - begin, cols});
  });
  return {values, scales};
}

at::Tensor swiglu(const at::Tensor& x) {
  const int64_t cols = x.size(1) / 2;
  at::Tensor out = empty({x.size(0), cols}, x.scalar_type());
  const kernels::Input in = input_of(x);
  const kernels::Output to = output_of(out);
  at::parallel_for(0, x.size(0), rows_per_thread(cols), [&](int64_t begin, int64_t end) {
    kernels::best().swiglu({in.from(begin, 0), to.from(begin, 0), end - begin, cols});
  });
  return out;
}

at::Tensor rms_norm(const at::Tensor& x, const at::Tensor& weight, float epsilon, float offset) {
  at::Tensor out = empty(x.sizes(), x.scalar_type());
  if (x.numel() == 0) return out;
  const at::Tensor dense = x.contiguous(), factors = weight.contiguous();
  const int64_t cols = weight.numel();
  const kernels::Input in{dense.const_data_ptr(), cols, dtype_of(x)};
  const kernels::Output to{out.mutable_data_ptr(), cols, in.dtype};
  at::parallel_for(0, x.numel() / cols, rows_per_thread(cols), [&](int64_t begin, int64_t end) {
    kernels::best().rms_norm(
        {in.from(begin, 0), factors.const_data_ptr(), to.from(begin, 0), end - begin, cols, epsilon, offset});
  });
  return out;
}

Results add_rms_norm(const at::Tensor& x, const Norm& norm) {
  Results results{empty(x.sizes(), x.scalar_type()), empty(x.sizes(), x.scalar_type())};
  if (x.numel() == 0) return results;
  const at::Tensor dense = x.contiguous(), residual = norm.residual.contiguous();
  const int64_t cols = x.size(-1);
  const Dtype dtype = dtype_of(x);
  sum_and_norm({.first_part = {dense.const_data_ptr(), cols, dtype},
                .out = {results.out.mutable_data_ptr(), cols, dtype},
                .rows = x.numel() / cols,
                .cols = cols},
               {.residual = {residual.const_data_ptr(), cols, dtype},
                .weight = norm.weight.const_data_ptr(),
                .new_residual = {results.residual.mutable_data_ptr(), cols, dtype},
                .epsilon = static_cast<float>(norm.eps)});
  return results;
}

}  // namespace flashcomm::cpu
