#include "backends/shm/collectives.h"

#include <cmath>
#include <cstring>

namespace flashcomm::shm {
namespace {

constexpr int64_t kCopyStep = int64_t{1} << 20;  // smaller tiles stay in the L2 cache, but lose more in extra rounds
constexpr int64_t kCacheLine = 64;

struct TileShape {
  int64_t rows;
  int64_t cols;
};

// A round carries `stripes` tiles from each rank.
TileShape tile_shape(const Channel& channel, const Reduction& job, int64_t rows, int64_t stripes) {
  const int64_t room = (job.compute_bound ? channel.capacity() : copy_step(channel)) / size_of(job.partial) / stripes;
  const int64_t tall = job.compute_bound ? std::min(rows, static_cast<int64_t>(std::sqrt(room))) : 1;
  const int64_t cols = even_piece(job.cols, room / std::max<int64_t>(tall, 1), 16);
  return {even_piece(rows, room / cols), cols};
}

// Every rank's [rows, cols] block in the area of the coming round.
class Blocks {
 public:
  Blocks(const Channel& channel, Dtype dtype, int64_t rows, int64_t cols)
      : first_{channel.area(), cols, dtype},
        spacing_(ceil_div(rows * cols * size_of(dtype), kCacheLine) * kCacheLine / size_of(dtype)),
        count_(channel.size()) {}

  kernels::Output of(int rank) const { return first_.from(0, rank * spacing_); }

  // Adds up rows `row` to `row + rows` of all blocks; they hold the job's columns from `col` on.
  void sum(const Reduction& job, int64_t row, int64_t rows, int64_t col, kernels::Output out) const {
    const auto* bias = static_cast<const std::byte*>(job.bias);
    job.sum({.first_part = {first_.from(row, 0).data, first_.stride, first_.dtype},
             .parts = count_,
             .part_stride = spacing_,
             .bias = bias != nullptr ? bias + col * size_of(out.dtype) : nullptr,
             .out = out,
             .rows = rows,
             .cols = first_.stride});
  }

 private:
  kernels::Output first_;
  int64_t spacing_;
  int64_t count_;
};

bool two_steps_pay(const Channel& channel, const Reduction& job, const Tile& tile) {
  const int64_t least_bytes = channel.size() > 2 ? 64 << 10 : 512 << 10;
  return channel.size() > 1 && tile.rows > 1 && tile.rows * tile.cols * size_of(job.partial) >= least_bytes;
}

// Each rank sums only its own rows of the tile, and a second round shares them.
void sum_in_two_steps(Channel& channel, const Reduction& job, const Blocks& partials, const Tile& tile) {
  const int64_t share = ceil_div(tile.rows, channel.size());
  const Blocks sums(channel, job.out.dtype, share, tile.cols);
  const int64_t first = channel.rank() * share;
  partials.sum(job, first, real_rows(tile.rows, first, share), tile.col, sums.of(channel.rank()));
  channel.exchange();
  for (int64_t row = 0; row < tile.rows; ++row) {
    std::memcpy(job.out.from(tile.row + row, tile.col).data,
                sums.of(static_cast<int>(row / share)).from(row % share, 0).data, tile.cols * size_of(job.out.dtype));
  }
}

}  // namespace

int64_t copy_step(const Channel& channel) {
  return std::min(kCopyStep, channel.capacity());
}

void all_reduce(Channel& channel, const Reduction& job) {
  if (job.tokens * job.cols == 0) return channel.exchange();  // the ranks still compare their calls
  const TileShape shape = tile_shape(channel, job, job.tokens, 1);
  for (int64_t row = 0; row < job.tokens; row += shape.rows) {
    for (int64_t col = 0; col < job.cols; col += shape.cols) {
      const Tile tile{row, std::min(shape.rows, job.tokens - row), col, std::min(shape.cols, job.cols - col)};
      const Blocks partials(channel, job.partial, tile.rows, tile.cols);
      job.produce(tile, partials.of(channel.rank()));
      channel.exchange();
      if (two_steps_pay(channel, job, tile)) {
        sum_in_two_steps(channel, job, partials, tile);
      } else {
        partials.sum(job, 0, tile.rows, col, job.out.from(row, col));
      }
    }
  }
}

void reduce_scatter(Channel& channel, const Reduction& job, int64_t local_rows) {
  if (job.tokens * job.cols == 0) return channel.exchange();
  const int64_t size = channel.size(), rank = channel.rank();
  // A round carries the same rows of every rank's share, so that all ranks have as much to sum.
  const int64_t busiest = std::min(local_rows, job.tokens);
  const TileShape shape = tile_shape(channel, job, busiest, size);
  for (int64_t row = 0; row < busiest; row += shape.rows) {
    const int64_t rows = std::min(shape.rows, busiest - row);
    const auto real_rows_of = [&](int64_t owner) { return real_rows(job.tokens, owner * local_rows + row, rows); };
    for (int64_t col = 0; col < job.cols; col += shape.cols) {
      const int64_t cols = std::min(shape.cols, job.cols - col);
      const Blocks partials(channel, job.partial, size * rows, cols);
      const kernels::Output mine = partials.of(channel.rank());
      if (rows == busiest) {  // the stripes adjoin
        job.produce({0, job.tokens, col, cols}, mine);
      } else {
        for (int64_t owner = 0; owner < size && real_rows_of(owner) > 0; ++owner) {
          job.produce({owner * local_rows + row, real_rows_of(owner), col, cols}, mine.from(owner * rows, 0));
        }
      }
      channel.exchange();
      partials.sum(job, rank * rows, real_rows_of(rank), col, job.out.from(row, col));
    }
  }
  for (int64_t row = real_rows(job.tokens, rank * local_rows, local_rows); row < local_rows; ++row) {
    std::memset(job.out.from(row, 0).data, 0, job.cols * size_of(job.out.dtype));
  }
}

void all_gather(Channel& channel, const Gather& job) {
  const int64_t busiest = std::min(job.share_bytes, job.total_bytes);
  if (busiest == 0) return channel.exchange();
  for (int64_t offset = 0; offset < busiest; offset += job.step_bytes) {
    const int64_t step = std::min(job.step_bytes, busiest - offset);
    const auto bytes_of = [&](int owner) { return real_rows(job.total_bytes, owner * job.share_bytes + offset, step); };
    std::byte* area = channel.area();
    std::memcpy(area + channel.rank() * step, job.share + offset, bytes_of(channel.rank()));
    channel.exchange();
    if (step == busiest) return job.consume(0, area, job.total_bytes);  // the shares adjoin
    for (int owner = 0; owner < channel.size() && bytes_of(owner) > 0; ++owner) {
      job.consume(owner * job.share_bytes + offset, area + owner * step, bytes_of(owner));
    }
  }
}

}  // namespace flashcomm::shm
