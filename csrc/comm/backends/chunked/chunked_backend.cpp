#include "comm/backends/chunked/chunked_backend.h"

#include "comm/backends/partial_mm.h"
#include "comm/wire/codec.h"
#include "compute/cpu.h"
#include "compute/local_mm.h"

namespace flashcomm {
namespace {

// A CPU matmul reads all the weight for each chunk of rows, and packs all of x for each chunk of columns. So smaller
// chunks than these cost more than they hide.
constexpr int64_t kMatmulChunkRows = 64, kMatmulChunkCols = 512;
// Up to here an all-reduce is cheaper as one gather of every rank's partial results than as two steps.
constexpr int64_t kOneStepBytes = int64_t{64} << 10;

int64_t bytes_that_travel(const Call& call, const Operands& operands) {
  const at::ScalarType type = gathers(call.op) ? operands.x.scalar_type() : operands.out_type();
  return call.tokens * call.cols * static_cast<int64_t>(c10::elementSize(type));
}

int64_t chunk_size(int64_t total, int64_t chunks, int64_t unit = 16) {
  return even_piece(total, std::max(ceil_div(total, chunks), unit), unit);
}

// The matrix that a reducing op writes.
at::Tensor result_for(const Call& call, const Operands& operands) {
  if (operands.out.defined()) return operands.out.view({call.local_rows, call.cols});
  return new_tensor({call.local_rows, call.cols}, operands.out_options());
}

// A CPU matmul would pack a weight that lies as [K, N] anew for each chunk, so it is transposed once.
Operands for_chunks_of_rows(Operands operands) {
  if (operands.w.defined() && operands.w.is_cpu()) operands.w = cpu::with_dense_rows(operands.w.t()).t();
  return operands;
}

// The rows of `x` that feed these rows of every rank's result, one rank after another. Those past the tokens are zero.
at::Tensor rows_of_each_share(const Call& call, int ranks, const at::Tensor& x, const Tile& tile) {
  at::DimVector sizes(x.sizes());
  sizes[0] = ranks * tile.rows;
  const at::Tensor picked = new_tensor(sizes, x.options());
  for (int rank = 0; rank < ranks; ++rank) {
    const int64_t first = rank * call.local_rows + tile.row, real = real_rows(call.tokens, first, tile.rows);
    if (real > 0) picked.narrow(0, rank * tile.rows, real).copy_(x.narrow(0, first, real));
    if (real < tile.rows) picked.narrow(0, rank * tile.rows + real, tile.rows - real).zero_();
  }
  return picked;
}

}  // namespace

// This rank's partial results: x @ w, or x itself if there is no w.
class ChunkedBackend::Partials {
 public:
  Partials(const Call& call, int ranks, Operands source) : call_(call), ranks_(ranks), source_(std::move(source)) {
    if (source_.x.dim() != 2) source_.x = source_.x.view({call.tokens, call.cols});
  }

  // Those that feed a tile of the result, padded with zero rows to `rows`.
  at::Tensor for_tile(const Tile& tile, int64_t rows) const {
    if (tile.rows == call_.local_rows) return columns_of(source_, tile, rows);
    const auto pick = [&](const at::Tensor& all) {
      if (!all.defined()) return all;
      return scatters(call_.op) ? rows_of_each_share(call_, ranks_, all, tile) : all.narrow(0, tile.row, tile.rows);
    };
    return columns_of(source_.with_x(pick(source_.x), pick(source_.x_scale)), tile, rows);
  }

 private:
  static at::Tensor columns_of(const Operands& source, const Tile& tile, int64_t rows) {
    if (source.w.defined()) return partial_mm(source, rows, tile.col, tile.cols);
    return pad_rows(tile.cols == source.x.size(1) ? source.x : source.x.narrow(1, tile.col, tile.cols), rows);
  }

  const Call& call_;
  int ranks_;
  Operands source_;
};

int64_t ChunkedBackend::worthwhile_chunks(const Call& call, const Operands& operands) const {
  return std::clamp<int64_t>(bytes_that_travel(call, operands) / chunk_bytes(), 1, max_chunks());
}

int64_t ChunkedBackend::fused_chunks(const Call& call, const Operands& operands) const {
  if (call.chunks > 0) return call.chunks;
  const int64_t chunks = worthwhile_chunks(call, operands);
  if (!device_.is_cpu()) return std::max<int64_t>(chunks, 2);
  if (gathers(call.op)) return std::clamp<int64_t>(call.local_rows / kMatmulChunkRows, 1, chunks);
  return std::max<int64_t>(std::min(chunks, std::max(call.tokens / kMatmulChunkRows, call.cols / kMatmulChunkCols)), 2);
}

// On the CPU a result is cut by rows if it has enough of them, and those travel with no copy.
Tile ChunkedBackend::first_chunk(const Call& call, Wire wire, int64_t chunks) const {
  if (device_.is_cpu() && call.tokens >= chunks * kMatmulChunkRows) {
    return {0, chunk_size(call.local_rows, chunks), 0, call.cols};
  }
  return {0, call.local_rows, 0, chunk_size(call.cols, chunks, wire::column_unit(wire))};
}

Route ChunkedBackend::own_route(const Call& call, const Operands& operands) const {
  if (size() == 1) return {false, "one rank has nothing to send"};
  if (call.tokens * call.cols == 0) return {false, "there is nothing to send"};
  if (call.fusion == Fusion::kOn) return {true, "fusion is on: chunks travel while the next ones are computed"};
  if (device_.is_cuda()) return {false, "chunks have not been measured on a GPU"};
  if (call.deferred) return {false, "the sum travels while other tokens are computed"};
  if (worthwhile_chunks(call, operands) < min_fused_chunks()) return {false, "too little travels to gain from chunks"};
  return {true, "enough travels for chunks, which are sent while the next ones are computed"};
}

const char* ChunkedBackend::wire_obstacle(const Call& call, const Operands& operands) const {
  if (transport_.senders() == 1) return "nothing crosses a link";
  const int64_t bytes = bytes_that_travel(call, operands);
  if (call.tokens * wire::int8_row_bytes(call.cols, device_) >= bytes) return "the rows are too short to shrink";
  if (!device_.is_cpu() && bytes <= kOneStepBytes)
    return "so small a sum takes less time than the ops that quantise it";
  return nullptr;
}

at::Tensor ChunkedBackend::reduce(const Call& call, const Operands& operands) {
  return own_reduce(call, {}, operands);
}

at::Tensor ChunkedBackend::unfused_reduce(const Call& call, const Operands& operands) {
  return own_reduce(call, {}, operands);
}

at::Tensor ChunkedBackend::own_reduce(const Call& call, const Route& route, const Operands& operands) {
  if (call.tokens * call.cols == 0) return result_for(call, operands);
  const bool we_sum = device_.is_cpu() || route.wire != Wire::kExact;
  // On a device, even an unfused matmul writes straight into the padded buffer that the collective works in.
  const bool multiplies_first = has_matmul(call.op) && !route.fused && we_sum;
  // One long message would hold up gloo's handshake for the other direction, and the link would carry one at a time.
  const int64_t chunks = route.fused        ? fused_chunks(call, operands)
                         : device_.is_cpu() ? worthwhile_chunks(call, operands)
                                            : 1;
  const Tile chunk = first_chunk(call, route.wire, chunks);
  Operands source = multiplies_first ? Operands{partial_mm(operands)} : operands.without_bias();
  if (chunk.rows < call.local_rows) source = for_chunks_of_rows(source);
  const Partials partials(call, size(), std::move(source));
  at::Tensor out = we_sum ? reduce_by_exchange(call, route.wire, partials, chunk, operands)
                          : reduce_on_device(call, partials, chunk.cols, operands);
  if (!call.deferred) pipeline_.drain();
  return out;
}

// gloo rounds after every addition, in an order that depends on the size, and its reduce-scatter sends as much as an
// all-reduce. So the transport only moves the partial results, and they are summed here, in fp32 as on shm.
at::Tensor ChunkedBackend::reduce_by_exchange(const Call& call, Wire wire, const Partials& partials, const Tile& chunk,
                                              const Operands& operands) {
  at::Tensor out = result_for(call, operands);
  const int senders = transport_.senders();
  const bool scatter = scatters(call.op);
  const bool one_step = !scatter && (senders <= 2 || static_cast<int64_t>(out.nbytes()) <= kOneStepBytes);
  const int64_t real = scatter ? real_rows(call.tokens, rank() * call.local_rows, call.local_rows) : call.tokens;
  if (real < call.local_rows) out.slice(0, real).zero_();

  const auto start = [&](const Tile& tile) {
    const int64_t share = scatter || one_step ? tile.rows : ceil_div(tile.rows, size());
    at::Tensor own_part = partials.for_tile(tile, one_step ? share : size() * share);
    // A host's sum is a partial result too.
    if (senders < size() && own_part.scalar_type() == at::kHalf) own_part = own_part.to(at::kFloat);
    const at::Tensor partial = wire::encode(wire, transport_.sum_on_host(own_part));
    const at::Tensor parts = new_tensor({senders, share, partial.size(1)}, partial.options());
    Transport::Wait wait =
        one_step ? transport_.gather_partials(parts, partial) : transport_.all_to_all(parts, partial);
    if (scatter || one_step) {
      const Tile mine{tile.row, real_rows(real, tile.row, tile.rows), tile.col, tile.cols};
      return pipeline_.add(out, std::move(wait),
                           [=, bias = operands.bias] { wire::sum(wire, parts, bias, out, mine); });
    }
    pipeline_.add(out, std::move(wait),
                  [=, this, bias = operands.bias] { gather_shares(wire, parts, bias, out, tile); });
    pipeline_.advance();  // the second steps must start; otherwise nothing need wait yet
  };
  for (int64_t row = 0; row < call.local_rows; row += chunk.rows) {
    for (int64_t col = 0; col < call.cols; col += chunk.cols) {
      start({row, std::min(chunk.rows, call.local_rows - row), col, std::min(chunk.cols, call.cols - col)});
    }
  }
  return out;
}

// The second step of an all-reduce: sums this rank's share of a tile's rows, and sends it to all.
void ChunkedBackend::gather_shares(Wire wire, const at::Tensor& parts, const at::Tensor& bias, const at::Tensor& out,
                                   const Tile& tile) {
  // The bias goes in before the only rounding, or after the last quantisation.
  const bool exact = wire == Wire::kExact;
  const int64_t share = parts.size(1);
  const at::Tensor own = out.new_zeros({share, tile.cols}, exact ? out.scalar_type() : at::kFloat);
  wire::sum(wire, parts, exact && bias.defined() ? bias.narrow(0, tile.col, tile.cols) : at::Tensor(), own,
            {0, real_rows(tile.rows, rank() * share, share), 0, tile.cols});
  const at::Tensor sent = wire::encode(wire, own), sums = new_tensor({1, size() * share, sent.size(1)}, sent.options());
  pipeline_.add(out, transport_.all_gather(sums, sent),
                [=] { wire::sum(wire, sums, exact ? at::Tensor() : bias, out, tile); });
}

at::Tensor ChunkedBackend::reduce_on_device(const Call& call, const Partials& partials, int64_t width,
                                            const Operands& operands) {
  const bool scatter = scatters(call.op);
  // A device's all-reduce works in place, so it needs a copy of an x that must stay as it is.
  const bool copies = !has_matmul(call.op) && !scatter && !operands.out.is_same(operands.x);
  at::Tensor out = width < call.cols ? result_for(call, operands) : at::Tensor();
  for (int64_t col = 0; col < call.cols; col += width) {
    const int64_t cols = std::min(width, call.cols - col);
    at::Tensor partial =
        partials.for_tile({0, call.local_rows, col, cols}, scatter ? size() * call.local_rows : call.tokens);
    if (copies) partial = result_for(call, operands).copy_(partial);
    const at::Tensor sum = scatter ? partial.new_empty({call.local_rows, cols}) : partial;
    if (!out.defined()) out = sum;
    pipeline_.add(out, scatter ? transport_.reduce_scatter(sum, partial) : transport_.all_reduce(partial),
                  [=, this, bias = operands.bias] {
                    if (!sum.is_same(out)) out.narrow(1, col, cols).copy_(sum);
                    if (col + cols == call.cols) add_bias(call, out, bias);
                  });
  }
  return out;
}

void ChunkedBackend::add_bias(const Call& call, const at::Tensor& out, const at::Tensor& bias) const {
  const int64_t rows = real_rows(call.tokens, scatters(call.op) ? rank() * call.local_rows : 0, out.size(0));
  if (bias.defined() && rows > 0) out.slice(0, 0, rows).add_(bias);
}

at::Tensor ChunkedBackend::gather(const Call& call, const at::Tensor& x) {
  at::DimVector sizes(x.sizes());
  sizes[0] = size() * call.local_rows;
  at::Tensor padded = new_tensor(sizes, x.options());
  if (padded.numel() > 0) transport_.all_gather(padded, x.contiguous())();
  return first_rows(padded, call.tokens);
}

at::Tensor ChunkedBackend::fused_gather(const Call& call, const Route& /*route*/, const Operands& operands) {
  at::Tensor out = new_tensor({call.tokens, call.shard}, operands.out_options());
  const at::Tensor scales = gather_scales(call, operands);
  const int64_t height = chunk_size(call.local_rows, fused_chunks(call, operands));
  const Operands product = height < call.local_rows ? for_chunks_of_rows(operands) : operands;
  const auto multiply = [&](const at::Tensor& x, int64_t first_row) {
    const int64_t rows = real_rows(call.tokens, first_row, x.size(0));
    if (rows == 0) return;
    local_mm(product.with_x(x.slice(0, 0, rows), scales, first_row), {0, rows, 0, call.shard},
             out.narrow(0, first_row, rows));
  };

  const at::Tensor share = operands.x.contiguous();
  for (int64_t row = 0; row < call.local_rows; row += height) {
    const at::Tensor chunk = share.slice(0, row, row + height);
    const at::Tensor parts = new_tensor({size(), chunk.size(0), call.cols}, share.options());
    pipeline_.add(out, transport_.all_gather(parts, chunk), [=, this] {
      for (int owner = 0; owner < size(); ++owner) {
        if (owner != rank()) multiply(parts[owner], owner * call.local_rows + row);
      }
    });
  }
  multiply(share, rank() * call.local_rows);  // this rank's own rows need no wait
  pipeline_.drain();
  return out;
}

}  // namespace flashcomm
