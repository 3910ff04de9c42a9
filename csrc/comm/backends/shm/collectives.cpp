#include "comm/backends/shm/collectives.h"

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

  // The sum of the blocks' `part`, whose first column is the job's column `col`.
  kernels::Sum sum_of(const Reduction& job, const Tile& part, int64_t col, kernels::Output out) const {
    const auto* bias = static_cast<const std::byte*>(job.bias);
    return {.first_part = {first_.from(part.row, part.col).data, first_.stride, first_.dtype},
            .parts = count_,
            .part_stride = spacing_,
            .bias = bias != nullptr ? bias + col * size_of(out.dtype) : nullptr,
            .out = out,
            .rows = part.rows,
            .cols = part.cols};
  }

 private:
  kernels::Output first_;
  int64_t spacing_;
  int64_t count_;
};

// Whether it pays for each rank to sum only its share of the tile, at the cost of a second round.
bool two_steps_pay(const Channel& channel, const Reduction& job, const Tile& tile) {
  const int64_t min_bytes = channel.size() > 2 ? 64 << 10 : 512 << 10;
  return channel.size() > 1 && tile.rows * tile.cols * size_of(job.partial) >= min_bytes;
}

// A rank's rows of the tile, or its columns of a single row. Rank 0's share is the largest, and others may be empty.
Tile share_of(const Channel& channel, const Tile& tile, int rank) {
  if (tile.rows > 1) {
    const int64_t rows = ceil_div(tile.rows, channel.size()), first = std::min(rank * rows, tile.rows);
    return {tile.row + first, real_rows(tile.rows, first, rows), tile.col, tile.cols};
  }
  const int64_t cols = rows_per_rank(tile.cols, channel.size(), kCacheLine), first = std::min(rank * cols, tile.cols);
  return {tile.row, 1, tile.col + first, real_rows(tile.cols, first, cols)};
}

// One round: sends this rank's partial results of the tile, and returns the sum that is then left for it to take.
kernels::Sum exchange_partials(Channel& channel, const Reduction& job, const Tile& tile, bool two_steps) {
  const Blocks partials(channel, job.partial, tile.rows, tile.cols);
  const kernels::Output block = partials.of(channel.rank());
  const bool has_source = job.source.data != nullptr;
  if (two_steps && has_source) {
    for (int peer = 0; peer < channel.size(); ++peer) {
      const Tile theirs = share_of(channel, tile, peer);
      if (peer != channel.rank()) job.produce(theirs, block.from(theirs.row - tile.row, theirs.col - tile.col));
    }
  } else {
    job.produce(tile, block);
  }
  channel.exchange();

  const Tile mine = two_steps ? share_of(channel, tile, channel.rank()) : tile;
  kernels::Sum sum = partials.sum_of(job, {mine.row - tile.row, mine.rows, mine.col - tile.col, mine.cols}, mine.col,
                                     job.out.from(mine.row, mine.col));
  if (has_source) {
    sum.own_part = channel.rank();
    sum.own = job.source.from(mine.row, mine.col);
  }
  return sum;
}

void copy_rows(kernels::Output to, kernels::Output from, const Tile& shape) {
  const int64_t row_bytes = shape.cols * size_of(to.dtype);
  const bool dense = to.stride == shape.cols && from.stride == shape.cols;
  for (int64_t row = 0; row < shape.rows; row += dense ? shape.rows : 1) {
    std::memcpy(to.from(row, 0).data, from.from(row, 0).data, dense ? shape.rows * row_bytes : row_bytes);
  }
}

// One round: completes a tile of `matrix`, of which each rank has written its own share.
void gather_shares(Channel& channel, kernels::Output matrix, const Tile& tile) {
  const Tile largest = share_of(channel, tile, 0), mine = share_of(channel, tile, channel.rank());
  const Blocks shares(channel, matrix.dtype, largest.rows, largest.cols);
  copy_rows(shares.of(channel.rank()), matrix.from(mine.row, mine.col), mine);
  channel.exchange();
  for (int peer = 0; peer < channel.size(); ++peer) {
    const Tile theirs = share_of(channel, tile, peer);
    if (peer != channel.rank()) copy_rows(matrix.from(theirs.row, theirs.col), shares.of(peer), theirs);
  }
}

// Calls `body` with each tile of `width` columns in a band of whole rows.
template <typename Body>
void for_each_tile(const Tile& band, int64_t width, const Body& body) {
  for (int64_t col = 0; col < band.cols; col += width) {
    body(Tile{band.row, band.rows, col, std::min(width, band.cols - col)});
  }
}

void sum_band(Channel& channel, const Reduction& job, const Tile& band, int64_t width) {
  for_each_tile(band, width, [&](const Tile& tile) {
    const bool two_steps = two_steps_pay(channel, job, tile);
    job.sum(exchange_partials(channel, job, tile, two_steps));
    if (two_steps) gather_shares(channel, job.out, tile);
  });
}

// For rows whose sums are in `out`.
void norm_sums(const Reduction& job, const kernels::AddNorm& norm, const Tile& rows) {
  const kernels::Output sums = job.out.from(rows.row, 0);
  job.sum_and_norm(
      {.first_part = {sums.data, sums.stride, sums.dtype}, .out = sums, .rows = rows.rows, .cols = rows.cols},
      norm.from(rows.row));
}

// A norm needs whole rows. Where tiles cut them, the sums wait in `out` until the band is complete.
void sum_and_norm_band(Channel& channel, const Reduction& job, const kernels::AddNorm& norm, const Tile& band,
                       int64_t width) {
  if (!job.shares_norm && two_steps_pay(channel, job, band)) {
    sum_band(channel, job, band, width);
    return norm_sums(job, norm, band);
  }
  const bool two_steps = band.rows > 1 && two_steps_pay(channel, job, band);
  const Tile mine = two_steps ? share_of(channel, band, channel.rank()) : band;
  if (width >= band.cols) {
    job.sum_and_norm(exchange_partials(channel, job, band, two_steps), norm.from(mine.row));
  } else {
    for_each_tile(band, width, [&](const Tile& tile) { job.sum(exchange_partials(channel, job, tile, two_steps)); });
    norm_sums(job, norm, mine);
  }
  if (!two_steps) return;
  for_each_tile(band, width, [&](const Tile& tile) {
    gather_shares(channel, job.out, tile);
    gather_shares(channel, norm.new_residual, tile);
  });
}

}  // namespace

int64_t copy_step(const Channel& channel) {
  return std::min(kCopyStep, channel.capacity());
}

void all_reduce(Channel& channel, const Reduction& job) {
  if (job.tokens * job.cols == 0) return channel.exchange();  // the ranks still compare their calls
  const TileShape shape = tile_shape(channel, job, job.tokens, 1);
  for (int64_t row = 0; row < job.tokens; row += shape.rows) {
    const Tile band{row, std::min(shape.rows, job.tokens - row), 0, job.cols};
    job.norm ? sum_and_norm_band(channel, job, *job.norm, band, shape.cols) : sum_band(channel, job, band, shape.cols);
  }
}

void reduce_scatter(Channel& channel, const Reduction& job, int64_t local_rows) {
  if (job.tokens * job.cols == 0) return channel.exchange();
  const int64_t size = channel.size(), rank = channel.rank();
  // A round carries the same rows of every rank's share, so that all ranks have as much to sum.
  const int64_t max_share = std::min(local_rows, job.tokens);
  const TileShape shape = tile_shape(channel, job, max_share, size);
  for (int64_t row = 0; row < max_share; row += shape.rows) {
    const int64_t rows = std::min(shape.rows, max_share - row);
    const auto real_rows_of = [&](int64_t owner) { return real_rows(job.tokens, owner * local_rows + row, rows); };
    for (int64_t col = 0; col < job.cols; col += shape.cols) {
      const int64_t cols = std::min(shape.cols, job.cols - col);
      const Blocks partials(channel, job.partial, size * rows, cols);
      const kernels::Output mine = partials.of(channel.rank());
      if (rows == max_share) {  // the stripes are adjacent
        job.produce({0, job.tokens, col, cols}, mine);
      } else {
        for (int64_t owner = 0; owner < size && real_rows_of(owner) > 0; ++owner) {
          job.produce({owner * local_rows + row, real_rows_of(owner), col, cols}, mine.from(owner * rows, 0));
        }
      }
      channel.exchange();
      job.sum(partials.sum_of(job, {rank * rows, real_rows_of(rank), 0, cols}, col, job.out.from(row, col)));
    }
  }
  for (int64_t row = real_rows(job.tokens, rank * local_rows, local_rows); row < local_rows; ++row) {
    std::memset(job.out.from(row, 0).data, 0, job.cols * size_of(job.out.dtype));
  }
}

void all_gather(Channel& channel, const Gather& job) {
  const int64_t max_share = std::min(job.share_bytes, job.total_bytes);
  if (max_share == 0) return channel.exchange();
  for (int64_t offset = 0; offset < max_share; offset += job.step_bytes) {
    const int64_t step = std::min(job.step_bytes, max_share - offset);
    const auto bytes_of = [&](int owner) { return real_rows(job.total_bytes, owner * job.share_bytes + offset, step); };
    std::byte* area = channel.area();
    std::memcpy(area + channel.rank() * step, job.share + offset, bytes_of(channel.rank()));
    channel.exchange();
    if (step == max_share) return job.consume(0, area, job.total_bytes);  // the shares are adjacent
    for (int owner = 0; owner < channel.size() && bytes_of(owner) > 0; ++owner) {
      job.consume(owner * job.share_bytes + offset, area + owner * step, bytes_of(owner));
    }
  }
}

}  // namespace flashcomm::shm
