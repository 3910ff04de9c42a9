#include "backends/c10d/c10d_backend.h"

#include <ATen/ops/cat.h>

#include "compute/cpu.h"
#include "compute/local_mm.h"

namespace flashcomm {
namespace {

// A chunk must take longer to send than a collective takes to start.
constexpr int64_t kChunkBytes = int64_t{256} << 10;
constexpr int64_t kMaxChunks = 8;
// Up to here an all-reduce is cheaper as one gather of every rank's partial results than as two steps.
constexpr int64_t kOneStepBytes = int64_t{64} << 10;

int64_t worthwhile_chunks(const Call& call, const Operands& operands) {
  const auto size =
      static_cast<int64_t>(c10::elementSize(gathers(call.op) ? operands.x.scalar_type() : operands.out_type()));
  return std::min(call.tokens * call.cols * size / kChunkBytes, kMaxChunks);
}

int64_t chunks_for(const Call& call, const Operands& operands) {
  return call.chunks > 0 ? call.chunks : std::max<int64_t>(worthwhile_chunks(call, operands), 2);
}

int64_t chunk_size(int64_t total, int64_t chunks) {
  return even_piece(total, ceil_div(total, chunks), 16);
}

// The matrix that a reducing op writes.
at::Tensor result_for(const Call& call, const Operands& operands) {
  if (operands.out.defined()) return operands.out.view({call.local_rows, call.cols});
  return new_tensor({call.local_rows, call.cols}, operands.out_options());
}

// Adds up the first `rows` rows of the matrices in `parts`, which is [ranks, rows or more, cols].
void sum_parts(const at::Tensor& parts, int64_t rows, const void* bias, kernels::Output out) {
  cpu::sum({.first_part = cpu::input_of(parts[0]),
            .parts = parts.size(0),
            .part_stride = parts.stride(0),
            .bias = bias,
            .out = out,
            .rows = rows,
            .cols = parts.size(2)});
}

}  // namespace

Route C10dBackend::choose_route(const Call& call, const Operands& operands) const {
  if (size() == 1) return {false, "one rank has nothing to send"};
  if (call.tokens * call.cols == 0) return {false, "there is nothing to send"};
  if (call.fusion == Fusion::kOn) return {true, "fusion is on: chunks travel while the next ones are computed"};
  if (worthwhile_chunks(call, operands) < 4) return {false, "under 1 MiB travels, too little to gain from chunks"};
  return {true, "1 MiB or more travels: chunks are sent while the next ones are computed"};
}

at::Tensor C10dBackend::reduce(const Call& call, const Operands& operands) {
  const at::Tensor x = operands.x.dim() == 2 ? operands.x : operands.x.view({call.tokens, call.cols});
  if (x.is_cpu()) {
    // One long message would hold up gloo's handshake for the other direction, and the link would carry one at a time.
    const auto columns = [&](int64_t rows, int64_t col, int64_t cols) {
      return pad_rows(x.narrow(1, col, cols), rows);
    };
    return reduce_on_cpu(call, columns, std::max<int64_t>(worthwhile_chunks(call, operands), 1), operands);
  }
  const auto produce = [&](int64_t rows, auto...) -> at::Tensor {
    // A device's all-reduce works in place.
    if (scatters(call.op)) return pad_rows(x, rows);
    if (!operands.out.defined()) return x.clone(at::MemoryFormat::Contiguous);
    return operands.out.is_same(operands.x) ? x : result_for(call, operands).copy_(x);
  };
  return reduce_on_device(call, produce, 1, operands);
}

at::Tensor C10dBackend::unfused_reduce(const Call& call, const Operands& operands) {
  // On a device, the matmul writes straight into the padded buffer that the collective works in.
  return operands.x.is_cpu() ? Backend::unfused_reduce(call, operands) : reduce_matmul(call, operands, 1);
}

at::Tensor C10dBackend::fused_reduce(const Call& call, const Route& /*route*/, const Operands& operands) {
  return reduce_matmul(call, operands, chunks_for(call, operands));
}

at::Tensor C10dBackend::reduce_matmul(const Call& call, const Operands& operands, int64_t chunks) {
  const Operands product = operands.without_bias();
  const auto produce = [&](int64_t rows, int64_t col, int64_t cols) { return padded_mm(product, rows, col, cols); };
  return operands.x.is_cpu() ? reduce_on_cpu(call, produce, chunks, operands)
                             : reduce_on_device(call, produce, chunks, operands);
}

// gloo rounds after every addition, in an order that depends on the size, and its reduce-scatter sends as much as an
// all-reduce. So it only moves the partial results, and our kernel sums them as it does on shm.
at::Tensor C10dBackend::reduce_on_cpu(const Call& call, const Produce& produce, int64_t chunks,
                                      const Operands& operands) {
  at::Tensor out = result_for(call, operands);
  if (out.numel() == 0) return out;
  const bool scatter = scatters(call.op);
  const bool one_step = !scatter && (size() <= 2 || static_cast<int64_t>(out.nbytes()) <= kOneStepBytes);
  const int64_t share = scatter || one_step ? call.local_rows : ceil_div(call.tokens, size());
  const int64_t my_rows = one_step ? share : real_rows(call.tokens, rank() * share, share);
  if (scatter) out.slice(0, my_rows).zero_();

  Pipeline pipeline;
  const int64_t width = chunk_size(call.cols, chunks);
  for (int64_t col = 0; col < call.cols; col += width) {
    const int64_t cols = std::min(width, call.cols - col);
    const at::Tensor partial = produce(one_step ? share : size() * share, col, cols);
    const at::Tensor parts = new_tensor({size(), share, cols}, out.options());
    const void* bias = cpu::element_of(operands.bias, col);
    pipeline.add(one_step ? transport_.all_gather(parts, partial) : transport_.all_to_all(parts, partial),
                 [=, this, &pipeline] {
                   if (scatter || one_step) return sum_parts(parts, my_rows, bias, cpu::output_of(out).from(0, col));
                   const at::Tensor mine = out.new_zeros({share, cols}), sums = parts.view({-1, cols});
                   sum_parts(parts, my_rows, bias, cpu::output_of(mine));
                   pipeline.add(transport_.all_gather(sums, mine),
                                [=] { out.narrow(1, col, cols).copy_(sums.slice(0, 0, call.tokens)); });
                 });
    if (!scatter && !one_step) pipeline.advance();  // the second steps must start; otherwise nothing need wait yet
  }
  pipeline.drain();
  return out;
}

at::Tensor C10dBackend::reduce_on_device(const Call& call, const Produce& produce, int64_t chunks,
                                         const Operands& operands) {
  if (call.tokens * call.cols == 0) return result_for(call, operands);
  const bool scatter = scatters(call.op);
  std::vector<at::Tensor> sums;
  std::vector<Transport::Wait> waits;
  const int64_t width = chunk_size(call.cols, chunks);
  for (int64_t col = 0; col < call.cols; col += width) {
    const int64_t cols = std::min(width, call.cols - col);
    const at::Tensor partial = produce(scatter ? size() * call.local_rows : call.tokens, col, cols);
    sums.push_back(scatter ? partial.new_empty({call.local_rows, cols}) : partial);
    waits.push_back(scatter ? transport_.reduce_scatter(sums.back(), partial) : transport_.all_reduce(partial));
  }
  for (const auto& wait : waits) wait();
  at::Tensor out = sums.size() == 1 ? sums.front() : at::cat(sums, 1);
  add_bias(call, out, operands.bias);
  return out;
}

void C10dBackend::add_bias(const Call& call, const at::Tensor& out, const at::Tensor& bias) const {
  const int64_t rows = real_rows(call.tokens, scatters(call.op) ? rank() * call.local_rows : 0, out.size(0));
  if (bias.defined() && rows > 0) out.slice(0, 0, rows).add_(bias);
}

at::Tensor C10dBackend::gather(const Call& call, const at::Tensor& x) {
  at::DimVector sizes(x.sizes());
  sizes[0] = size() * call.local_rows;
  at::Tensor padded = new_tensor(sizes, x.options());
  if (padded.numel() > 0) transport_.all_gather(padded, x.contiguous())();
  return first_rows(padded, call.tokens);
}

at::Tensor C10dBackend::fused_gather(const Call& call, const Route& /*route*/, const Operands& operands) {
  at::Tensor out = new_tensor({call.tokens, call.shard}, operands.out_options());
  const at::Tensor scales = gather_scales(call, operands);
  const auto multiply = [&](const at::Tensor& x, int64_t first_row) {
    const int64_t rows = real_rows(call.tokens, first_row, x.size(0));
    if (rows == 0) return;
    local_mm(operands.with_x(x.slice(0, 0, rows), scales, first_row), {0, rows, 0, call.shard},
             out.narrow(0, first_row, rows));
  };

  Pipeline pipeline;
  const at::Tensor share = operands.x.contiguous();
  const int64_t height = chunk_size(call.local_rows, chunks_for(call, operands));
  for (int64_t row = 0; row < call.local_rows; row += height) {
    const at::Tensor chunk = share.slice(0, row, row + height);
    const at::Tensor parts = new_tensor({size(), chunk.size(0), call.cols}, share.options());
    pipeline.add(transport_.all_gather(parts, chunk), [=, this] {
      for (int owner = 0; owner < size(); ++owner) {
        if (owner != rank()) multiply(parts[owner], owner * call.local_rows + row);
      }
    });
  }
  multiply(share, rank() * call.local_rows);  // this rank's own rows need no wait
  pipeline.drain();
  return out;
}

}  // namespace flashcomm
