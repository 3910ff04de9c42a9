#include "compute/cpu.h"

#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>

#include <algorithm>
#include <cstring>
#include <vector>

#include "compute/block_cache.h"
#include "compute/recycler.h"

namespace flashcomm::cpu {
namespace {

// Below this, waking a second thread costs more than it saves.
constexpr int64_t kElementsPerThread = int64_t{1} << 15;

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

}  // namespace

Dtype dtype_of(const at::Tensor& tensor) {
  switch (tensor.scalar_type()) {
    case at::kBFloat16:
      return Dtype::kBFloat16;
    case at::kHalf:
      return Dtype::kFloat16;
    case at::kChar:
      return Dtype::kInt8;
    case at::kByte:
      return Dtype::kPacked;
    default:
      TORCH_INTERNAL_ASSERT(tensor.scalar_type() == at::kFloat);
      return Dtype::kFloat32;
  }
}

at::Tensor empty(at::IntArrayRef sizes, at::ScalarType type) {
  Recycler* recycler = Recycler::current();
  if (const at::Tensor* spare = recycler != nullptr ? recycler->find(sizes, type) : nullptr) return *spare;
  at::Tensor made(
      at::detail::empty_generic(sizes, block_cache(), c10::DispatchKeySet(c10::DispatchKey::CPU), type, {}));
  if (recycler != nullptr) recycler->keep(made);
  return made;
}

void* scratch(int64_t bytes) {
  struct alignas(64) Line {
    std::byte bytes[64];
  };
  thread_local std::vector<Line> lines;
  if (const int64_t count = ceil_div(bytes, sizeof(Line)); std::ssize(lines) < count) lines = std::vector<Line>(count);
  return lines.data();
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

void quantize(const kernels::Quantize& args) {
  at::parallel_for(0, args.rows, rows_per_thread(args.cols), [&](int64_t begin, int64_t end) {
    kernels::best().quantize(
        {args.in.from(begin, 0), args.out + begin * args.cols, args.scale + begin, end - begin, args.cols});
  });
}

std::tuple<at::Tensor, at::Tensor> quantize(const at::Tensor& x) {
  const at::Tensor rows = with_dense_rows(x);
  const at::Tensor values = empty(x.sizes(), at::kChar), scales = empty({x.size(0)}, at::kFloat);
  quantize({input_of(rows), values.mutable_data_ptr<int8_t>(), scales.mutable_data_ptr<float>(), x.size(0), x.size(1)});
  return {values, scales};
}

void gate(const kernels::Gate& args) {
  at::parallel_for(0, args.rows, rows_per_thread(args.cols), [&](int64_t begin, int64_t end) {
    kernels::best().gate({args.in.from(begin, 0), args.out.from(begin, 0), end - begin, args.cols, args.activation});
  });
}

at::Tensor gate(const at::Tensor& x, kernels::Activation activation) {
  at::Tensor out = empty({x.size(0), x.size(1) / 2}, x.scalar_type());
  gate({input_of(x), output_of(out), out.size(0), out.size(1), activation});
  return out;
}

at::Tensor rms_norm(const at::Tensor& x, const Norm& norm) {
  at::Tensor out = empty(x.sizes(), x.scalar_type());
  if (x.numel() == 0) return out;
  const at::Tensor dense = x.contiguous(), factors = norm.weight.contiguous();
  const int64_t cols = factors.numel();
  const auto epsilon = static_cast<float>(norm.eps), offset = static_cast<float>(norm.offset);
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
                .epsilon = static_cast<float>(norm.eps),
                .offset = static_cast<float>(norm.offset)});
  return results;
}

}  // namespace flashcomm::cpu
