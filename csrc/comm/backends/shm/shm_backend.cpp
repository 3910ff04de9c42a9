#include "comm/backends/shm/shm_backend.h"

#include <ATen/ops/from_blob.h>

#include "comm/backends/partial_mm.h"
#include "compute/cpu.h"

namespace flashcomm {
namespace {

const std::byte* bytes_of(const at::Tensor& tensor) {
  return static_cast<const std::byte*>(tensor.const_data_ptr());
}

// A Reduction's `produce` that copies from `source`, which must outlive it.
auto copier_of(const kernels::Input& source) {
  return [&source](const Tile& tile, kernels::Output to) {
    const kernels::Input from = source.from(tile.row, tile.col);
    const bool dense = tile.rows == 1 || (from.stride == tile.cols && to.stride == tile.cols);
    if (dense) return cpu::copy(to.data, from.data, tile.rows * tile.cols * size_of(to.dtype));
    cpu::sum({.first_part = from, .out = to, .rows = tile.rows, .cols = tile.cols});
  };
}

}  // namespace

Route ShmBackend::choose_route(const Call& call, const Operands& operands) const {
  if (!gathers(call.op)) return {true, "the matmul writes into shared memory, which saves a copy at every size"};
  if (channel_ && call.cols * operands.x.element_size() > channel_->capacity()) {
    return {false, "one row of x is larger than a tile of shared memory"};
  }
  return {true, "the matmul reads from shared memory, which saves a copy at every size"};
}

at::Tensor ShmBackend::reduce(const Call& call, const Operands& operands) {
  if (!operands.out.defined()) return reduce_copy(call, operands.x, operands).out;
  // Both tensors are contiguous, so they are summed as one long row.
  const int64_t count = call.tokens * call.cols;
  const Dtype dtype = cpu::dtype_of(operands.x);
  const kernels::Output out{operands.out.mutable_data_ptr(), count, dtype};
  const kernels::Input source{operands.x.const_data_ptr(), count, dtype};
  shm::all_reduce(*channel_, {.tokens = 1,
                              .cols = count,
                              .partial = dtype,
                              .produce = copier_of(source),
                              .sum = cpu::sum,
                              .out = out,
                              .source = source});
  return operands.out;
}

at::Tensor ShmBackend::fused_reduce(const Call& call, const Route& /*route*/, const Operands& operands) {
  return reduce_product(call, operands).out;
}

at::Tensor ShmBackend::unfused_reduce(const Call& call, const Operands& operands) {
  return reduce_copy(call, partial_mm(operands), operands).out;
}

Results ShmBackend::reduce_and_norm(const Call& call, const Route& route, const Operands& operands) {
  if (!has_matmul(call.op)) return reduce_copy(call, operands.x, operands);
  if (route.fused) return reduce_product(call, operands);
  return reduce_copy(call, partial_mm(operands), operands);
}

Results ShmBackend::reduce_copy(const Call& call, const at::Tensor& partial, const Operands& operands) {
  const at::Tensor rows = cpu::with_dense_rows(partial);
  const kernels::Input source = cpu::input_of(rows);
  return run_reduction(call, {.partial = source.dtype, .produce = copier_of(source), .source = source}, operands);
}

Results ShmBackend::reduce_product(const Call& call, const Operands& operands) {
  const Operands product = operands.without_bias();
  const auto multiply = [&](const Tile& tile, kernels::Output to) { cpu::matmul(product, tile, to); };
  return run_reduction(call, {.partial = Dtype::kFloat32, .produce = multiply, .compute_bound = true}, operands);
}

Results ShmBackend::run_reduction(const Call& call, shm::Reduction job, const Operands& operands) {
  Results results{cpu::empty({call.local_rows, call.cols}, operands.out_type())};
  job.tokens = call.tokens;
  job.cols = call.cols;
  job.sum = cpu::sum;
  job.bias = cpu::element_of(operands.bias);
  job.out = cpu::output_of(results.out);
  at::Tensor residual;
  if (operands.has_norm()) {
    residual = cpu::with_dense_rows(operands.norm.residual);
    results.residual = cpu::empty({call.local_rows, call.cols}, operands.out_type());
    job.norm = {cpu::input_of(residual), cpu::element_of(operands.norm.weight), cpu::output_of(results.residual),
                static_cast<float>(operands.norm.eps), static_cast<float>(operands.norm.offset)};
    job.shares_norm = has_norm(call.op);
    job.sum_and_norm = cpu::sum_and_norm;
  }
  scatters(call.op) ? shm::reduce_scatter(*channel_, job, call.local_rows) : shm::all_reduce(*channel_, job);
  return results;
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
