#include "comm/wire/codec.h"

#include <ATen/Parallel.h>

#include "comm/wire/device_codec.h"
#include "compute/cpu.h"

namespace flashcomm::wire {
namespace {

// Fewer values than this are not worth a second thread.
constexpr int64_t kValuesPerThread = int64_t{1} << 15;

}  // namespace

int64_t column_unit(Wire wire) {
  return wire == Wire::kExact ? 16 : kernels::kWireBlock;
}

int64_t int8_row_bytes(int64_t cols, at::Device device) {
  return ceil_div(cols, kernels::kWireBlock) * (device.is_cpu() ? kernels::kWireBlockBytes : kDeviceBlockBytes);
}

at::Tensor encode(Wire wire, const at::Tensor& matrix) {
  if (wire == Wire::kExact) return matrix;
  if (!matrix.is_cpu()) return encode_on_device(matrix);
  const int64_t cols = matrix.size(1), width = int8_row_bytes(cols, at::kCPU);
  at::Tensor encoded = cpu::empty({matrix.size(0), width}, at::kChar);
  const kernels::Input in = cpu::input_of(matrix);
  auto* out = static_cast<int8_t*>(encoded.mutable_data_ptr());
  at::parallel_for(0, matrix.size(0), ceil_div(kValuesPerThread, cols), [&](int64_t begin, int64_t end) {
    kernels::best().wire_encode({in.from(begin, 0), out + begin * width, end - begin, cols});
  });
  return encoded;
}

void sum(Wire wire, const at::Tensor& parts, const at::Tensor& bias, const at::Tensor& out, const Tile& tile) {
  if (tile.rows == 0) return;
  if (!parts.is_cpu()) return sum_on_device(parts, bias, out, tile);
  const int64_t width = parts.size(2), part_stride = parts.size(1) * width;
  const void* biases = cpu::element_of(bias, tile.col);
  const kernels::Output to = cpu::output_of(out).from(tile.row, tile.col);
  if (wire == Wire::kExact) {
    return cpu::sum({.first_part = {parts.const_data_ptr(), width, cpu::dtype_of(parts)},
                     .parts = parts.size(0),
                     .part_stride = part_stride,
                     .bias = biases,
                     .out = to,
                     .rows = tile.rows,
                     .cols = tile.cols});
  }
  const auto* first = static_cast<const int8_t*>(parts.const_data_ptr());
  at::parallel_for(0, tile.rows, ceil_div(kValuesPerThread, tile.cols), [&](int64_t begin, int64_t end) {
    kernels::best().wire_sum(
        {first + begin * width, parts.size(0), part_stride, biases, to.from(begin, 0), end - begin, tile.cols});
  });
}

}  // namespace flashcomm::wire
