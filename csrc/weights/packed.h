// A packed weight: bytes that describe themselves, so that one tensor holds all of it. kernels/packed.h has the strips.
//
// They are a header, the runs, whether each block opens a group, the order of the columns if they have one, and then
// each run's strips. A rank's saved state holds them as they are, so the header's magic number changes with the layout.
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "kernels/packed.h"

namespace flashcomm::packed {

// Adjacent rows in one encoding. A merged layer has several runs if its parts are encoded differently.
struct Run {
  int32_t encoding = 0;
  int32_t rows = 0;
};

// Throws std::invalid_argument for a name that is not in kernels::kEncodings.
int32_t encoding_named(std::string_view name);

// 32 weights of one row, as `Scaling` describes them.
struct Block {
  uint32_t quads[8] = {};  // the codes, or the nibbles that index them, a byte each
  uint32_t parameters[2] = {};
  uint16_t group[2] = {};
};

// A block in any encoding, read back. A weight is its half's scale * (code - zero) + offset.
struct Codes {
  int8_t codes[kernels::kBlockWidth] = {};
  float scales[2] = {};
  int zero = 0;
  float offset = 0;
};

struct Layout {
  std::vector<uint8_t> header;  // all that comes before the strips
  int64_t bytes = 0;            // with the strips
};

// `groups` numbers each block's group, and `order`, unless it is empty, is as in kernels::QuantizeBlocks.
Layout lay_out(std::span<const Run> runs, int64_t cols, std::span<const int64_t> groups,
               std::span<const int32_t> order);

class Weight {
 public:
  // The strips of one run.
  struct Strips {
    int64_t first_row, rows;
    int32_t encoding;
    uint8_t* data;
    int64_t bytes;  // of each
  };

  // Throws std::invalid_argument unless these are a whole packed weight of so many rows.
  Weight(const void* bytes, int64_t size, int64_t rows);

  int64_t cols() const { return cols_; }
  int64_t blocks() const { return blocks_; }
  const uint8_t* opens_group() const { return opens_group_; }
  const int32_t* order() const { return order_; }
  Strips strips_of(int64_t row) const;

  // `blocks()` of them. The last row of a run also clears the rest of its strip.
  void write_row(int64_t row, const Block* blocks) const;
  std::vector<Codes> codes_of(int64_t row) const;
  // The `cols()` real values.
  void read_row(int64_t row, float* out) const;

 private:
  template <typename Visit>
  void along(const Strips& strips, int64_t row, const Visit& visit) const;

  std::span<const Run> runs_;
  int64_t cols_ = 0, blocks_ = 0, groups_ = 0;
  const uint8_t* opens_group_ = nullptr;
  const int32_t* order_ = nullptr;
  uint8_t* strips_ = nullptr;
};

}  // namespace flashcomm::packed
