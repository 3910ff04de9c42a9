#include "backends/shm/shm_backend.h"

#include <ATen/ops/from_blob.h>

#include "backends/cpu.h"

namespace flashcomm {
namespace {

const std::byte* bytes_of(const at::Tensor& tensor) {
  return static_cast<const std::byte*>(tensor.const_data_ptr());
}

}  // namespace

Route ShmBackend::choose_route(const Call& call, const Operands& operands) const {
  if (!gathers(call.op)) return {true, "the matmul writes into shared memory, which saves a copy at every size"};
  if (channel_ && call.cols * operands.x.element_size() > channel_->capacity()) {
    return {false, "one row of x is larger than a tile of shared memory"};
  }
  return {true, "the matmul reads from shared memory, which saves a copy at every size"};
}

at::Tensor ShmBackend::run_reduction(const Call& call, shm::Reduction job, at::ScalarType out_type,
                                     const at::Tensor& bias) {
  at::Tensor out = cpu::empty({call.local_rows, call.cols}, out_type);
  job.tokens = call.tokens;
  job.cols = call.cols;
  job.sum = cpu::sum;
  job.bias = cpu::element_of(bias);
  job.out = cpu::output_of(out);
  scatters(call.op) ? shm::reduce_scatter(*channel_, job, call.local_rows) : shm::all_reduce(*channel_, job);
  return out;
}

at::Tensor ShmBackend::reduce(const Call& call, const at::Tensor& x, const at::Tensor& bias) {
  const at::Tensor rows = x.stride(1) == 1 ? x : x.contiguous();
  const kernels::Input partial = cpu::input_of(rows);
  const auto copy = [&](const Tile& tile, kernels::Output to) {
    const kernels::Input from = partial.from(tile.row, tile.col);
    if (from.stride == tile.cols) return cpu::copy(to.data, from.data, tile.rows * tile.cols * size_of(to.dtype));
    cpu::sum({.first_part = from, .out = to, .rows = tile.rows, .cols = tile.cols});
  };
  return run_reduction(call, {.partial = partial.dtype, .produce = copy}, x.scalar_type(), bias);
}

at::Tensor ShmBackend::fused_reduce(const Call& call, const Route& /*route*/, const Operands& operands) {
  const Operands product = operands.without_bias();
  const auto multiply = [&](const Tile& tile, kernels::Output to) { cpu::matmul(product, tile, to); };
  return run_reduction(call, {.partial = Dtype::kFloat32, .produce = multiply, .compute_bound = true},
                       operands.out_type(), operands.bias);
}

at::Tensor ShmBackend::gather(const Call& call, const at::Tensor& x) {
  at::DimVector sizes(x.sizes());
  sizes[0] = call.tokens;
  at::Tensor out = cpu::empty(sizes, x.scalar_type());
  auto* result = static_cast<std::byte*>(out.mutable_data_ptr());
  const at::Tensor share = x.contiguous();
  shm::all_gather(*channel_, {.share = bytes_of(share),
                              .share_bytes = static_cast<int64_t>(share.nbytes()),
                              .total_bytes = static_cast<int64_t>(out.nbytes()),
                              .step_bytes = shm::copy_step(*channel_),
                              .consume = [result](int64_t offset, const std::byte* data, int64_t bytes) {
                                cpu::copy(result + offset, data, bytes);
                              }});
  return out;
}

at::Tensor ShmBackend::fused_gather(const Call& call, const Route& /*route*/, const Operands& operands) {
  at::Tensor out = cpu::empty({call.tokens, call.shard}, operands.out_type());
  const at::Tensor scales = gather_scales(call, operands);
  const auto multiply = [&](const std::byte* data, int64_t first_row, int64_t rows) {
    const at::Tensor x = at::from_blob(const_cast<std::byte*>(data), {rows, call.cols}, operands.x.options());
    cpu::matmul(operands.with_x(x, scales, first_row), {0, rows, 0, call.shard},
                cpu::output_of(out).from(first_row, 0));
  };
  const at::Tensor share = operands.x.contiguous();
  const int64_t row_bytes = call.cols * share.element_size();
  if (row_bytes == 0) {  // nothing travels, and the result is the bias
    channel_->exchange();
    multiply(nullptr, 0, call.tokens);
    return out;
  }
  shm::all_gather(*channel_, {.share = bytes_of(share),
                              .share_bytes = call.local_rows * row_bytes,
                              .total_bytes = call.tokens * row_bytes,
                              .step_bytes = even_piece(call.local_rows, channel_->capacity() / row_bytes) * row_bytes,
                              .consume = [&](int64_t offset, const std::byte* data, int64_t bytes) {
                                multiply(data, offset / row_bytes, bytes / row_bytes);
                              }});
  return out;
}

}  // namespace flashcomm
