#include "weights/packed.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <stdexcept>
#include <string>
#include <utility>

#include "common/rows.h"

namespace flashcomm::packed {
namespace {

using kernels::Encoding, kernels::kBlockWidth, kernels::kEncodings, kernels::kPlaneBytes, kernels::kStripRows;
using kernels::Scaling;

struct Header {
  uint32_t magic = 0x31514346;  // "FCQ1"
  int32_t cols = 0;
  int32_t blocks = 0;
  int32_t groups = 0;
  int32_t runs = 0;
  int32_t has_order = 0;

  int64_t opens_at() const { return int64_t{sizeof(Header)} + runs * int64_t{sizeof(Run)}; }
  int64_t order_at() const { return ceil_div(opens_at() + blocks, 4) * 4; }
  int64_t strips_at() const { return ceil_div(order_at() + (has_order != 0 ? 4 * kBlockWidth * blocks : 0), 64) * 64; }
};

int64_t strip_bytes(const Encoding& encoding, int64_t blocks, int64_t groups) {
  return blocks * encoding.block_bytes() + groups * encoding.group_bytes();
}

// A row's entry in a plane.
void put(uint8_t* plane, int64_t lane, int64_t width, uint32_t value) {
  if (width == 4) std::memcpy(plane + 4 * lane, &value, 4);
  if (width == 2) std::memcpy(plane + 2 * lane, &value, 2);
  if (width == 1) plane[lane] = static_cast<uint8_t>(value);
}

uint32_t get(const uint8_t* plane, int64_t lane, int64_t width) {
  uint32_t value = 0;
  std::memcpy(&value, plane + width * lane, width);
  return value;
}

void write_block(const Encoding& encoding, const Block& block, uint8_t* group, uint8_t* to, int64_t lane) {
  const uint32_t* quads = block.quads;
  for (int64_t i = 0; i < encoding.group_bytes() / (2 * kStripRows); ++i)
    put(group, i * kStripRows + lane, 2, block.group[i]);
  if (encoding.bits == 8) {
    for (int64_t quad = 0; quad < 8; ++quad) put(to + quad * kPlaneBytes, lane, 4, quads[quad]);
  } else {
    for (int64_t pair = 0; pair < 4; ++pair) {
      put(to + pair * kPlaneBytes, lane, 4, (quads[2 * pair] & 0x0f0f0f0f) | (quads[2 * pair + 1] & 0x0f0f0f0f) << 4);
    }
    for (int64_t plane = 0, high = encoding.bits - 4; plane < high; ++plane) {
      uint32_t word = 0;
      for (int64_t i = 0, count = high == 1 ? 8 : 4; i < count; ++i) {
        word |= (quads[plane * count + i] >> 4 & 0x03030303) << (i * high);
      }
      put(to + (4 + plane) * kPlaneBytes, lane, 4, word);
    }
  }
  to += encoding.code_bytes();
  put(to, lane, encoding.parameter_bytes(0), block.parameters[0]);
  put(to + kStripRows * encoding.parameter_bytes(0), lane, encoding.parameter_bytes(1), block.parameters[1]);
}

float real(Dtype dtype, uint32_t bits) {
  if (dtype != Dtype::kFloat16) return std::bit_cast<float>(dtype == Dtype::kFloat32 ? bits : bits << 16);
  const uint32_t rest = (bits & 0x7fff) << 13;
  const float magnitude = std::bit_cast<float>(rest >= 0x0f800000 ? rest | 0x7f800000 : rest) * 0x1p112F;
  return (bits & 0x8000) != 0 ? -magnitude : magnitude;
}

int code_of(const Encoding& encoding, const uint8_t* block, int64_t lane, int64_t place) {
  const auto byte = [&](int64_t plane) { return block[plane * kPlaneBytes + 4 * lane + place % 4]; };
  const int64_t quad = place / 4, high = encoding.bits - 4;
  if (encoding.bits == 8) return byte(quad);
  const int low = byte(quad / 2) >> (quad % 2 * 4) & 15;
  if (high == 0) return encoding.levels != nullptr ? encoding.levels[low] : low;
  return low | (byte(4 + quad * high / 8) >> (quad * high % 8) & ((1 << high) - 1)) << 4;
}

Codes read_block(const Encoding& encoding, const uint8_t* group, const uint8_t* block, int64_t lane) {
  const uint8_t* parameters = block + encoding.code_bytes();
  const uint32_t first = get(parameters, lane, encoding.parameter_bytes(0));
  const uint32_t second = get(parameters + kStripRows * encoding.parameter_bytes(0), lane, encoding.parameter_bytes(1));
  const auto of_group = [&](int64_t i) { return real(Dtype::kFloat16, get(group, i * kStripRows + lane, 2)); };
  Codes out{.scales = {real(encoding.scale, first), real(encoding.scale, first)},
            .zero = encoding.scaling == Scaling::kZero ? static_cast<int>(second) : encoding.zero};
  if (encoding.scaling == Scaling::kOffset) out.offset = real(encoding.scale, second);
  if (encoding.scaling == Scaling::kTwoLevel) {
    out.scales[0] = out.scales[1] = of_group(0) * static_cast<float>(first);
    out.offset = -of_group(1) * static_cast<float>(second);
  }
  if (encoding.scaling == Scaling::kHalves) {
    out.scales[0] = of_group(0) * static_cast<float>(static_cast<int8_t>(first));
    out.scales[1] = of_group(0) * static_cast<float>(static_cast<int8_t>(second));
  }
  const int middle = 1 << (std::max(encoding.bits, encoding.level_bits) - 1);
  out.zero -= middle;
  for (int64_t place = 0; place < kBlockWidth; ++place) {
    out.codes[place] = static_cast<int8_t>(code_of(encoding, block, lane, place) - middle);
  }
  return out;
}

void require(bool holds) {
  if (!holds) {
    throw std::invalid_argument("a uint8 weight must be the whole of one that flashcomm has packed, but this is not");
  }
}

}  // namespace

int32_t encoding_named(std::string_view name) {
  const auto* found = std::ranges::find_if(kEncodings, [&](const Encoding& each) { return each.name == name; });
  if (found == kEncodings.end()) throw std::invalid_argument("there is no packed encoding " + std::string(name));
  return static_cast<int32_t>(found - kEncodings.begin());
}

Layout lay_out(std::span<const Run> runs, int64_t cols, std::span<const int64_t> groups,
               std::span<const int32_t> order) {
  Header header{.cols = static_cast<int32_t>(cols),
                .blocks = static_cast<int32_t>(groups.size()),
                .runs = static_cast<int32_t>(runs.size()),
                .has_order = order.empty() ? 0 : 1};
  require(order.empty() || std::ssize(order) == header.blocks * kBlockWidth);
  Layout layout{std::vector<uint8_t>(header.strips_at()), header.strips_at()};
  uint8_t* bytes = layout.header.data();
  for (int64_t block = 0; block < header.blocks; ++block) {
    header.groups += bytes[header.opens_at() + block] = block == 0 || groups[block] != groups[block - 1] ? 1 : 0;
  }
  std::memcpy(bytes, &header, sizeof header);
  std::ranges::copy(runs, reinterpret_cast<Run*>(bytes + sizeof header));
  std::ranges::copy(order, reinterpret_cast<int32_t*>(bytes + header.order_at()));
  for (const Run& run : runs) {
    layout.bytes +=
        ceil_div(run.rows, kStripRows) * strip_bytes(kEncodings.at(run.encoding), header.blocks, header.groups);
  }
  return layout;
}

Weight::Weight(const void* bytes, int64_t size, int64_t rows) {
  require(size >= int64_t{sizeof(Header)} && reinterpret_cast<uintptr_t>(bytes) % alignof(Header) == 0);
  const Header& header = *static_cast<const Header*>(bytes);
  require(header.magic == Header{}.magic && std::min({header.cols, header.blocks, header.runs}) >= 0 &&
          header.strips_at() <= size && header.cols <= header.blocks * kBlockWidth);
  auto* start = const_cast<uint8_t*>(static_cast<const uint8_t*>(bytes));
  runs_ = {reinterpret_cast<const Run*>(start + sizeof header), static_cast<size_t>(header.runs)};
  cols_ = header.cols;
  blocks_ = header.blocks;
  groups_ = header.groups;
  opens_group_ = start + header.opens_at();
  order_ = header.has_order != 0 ? reinterpret_cast<const int32_t*>(start + header.order_at()) : nullptr;
  strips_ = start + header.strips_at();
  require(blocks_ - std::count(opens_group_, opens_group_ + blocks_, 0) == groups_);
  size -= header.strips_at();
  for (const Run& run : runs_) {
    require(run.encoding >= 0 && run.encoding < std::ssize(kEncodings) && run.rows >= 0 && run.rows <= rows);
    size -= ceil_div(run.rows, kStripRows) * strip_bytes(kEncodings[run.encoding], blocks_, groups_);
    rows -= run.rows;
  }
  require(size >= 0 && rows == 0);
}

Weight::Strips Weight::strips_of(int64_t row) const {
  Strips strips{.first_row = 0, .rows = 0, .encoding = 0, .data = strips_, .bytes = 0};
  for (const Run& run : runs_) {
    strips = {strips.first_row + strips.rows, run.rows, run.encoding,
              strips.data + ceil_div(strips.rows, kStripRows) * strips.bytes,
              strip_bytes(kEncodings[run.encoding], blocks_, groups_)};
    if (row >= strips.first_row && row < strips.first_row + strips.rows) return strips;
  }
  throw std::out_of_range("a packed weight has no row " + std::to_string(row));
}

// Calls visit(block's number, its group, its bytes) along the strip of a run's row.
template <typename Visit>
void Weight::along(const Strips& strips, int64_t row, const Visit& visit) const {
  const Encoding& encoding = kEncodings[strips.encoding];
  uint8_t *at = strips.data + row / kStripRows * strips.bytes, *group = at;
  for (int64_t block = 0; block < blocks_; ++block, at += encoding.block_bytes()) {
    if (opens_group_[block] != 0) group = std::exchange(at, at + encoding.group_bytes());
    visit(block, group, at);
  }
}

void Weight::write_row(int64_t row, const Block* blocks) const {
  const Strips strips = strips_of(row);
  const Encoding encoding = kEncodings[strips.encoding];
  row -= strips.first_row;
  const int64_t lane = row % kStripRows, end = row + 1 == strips.rows ? kStripRows : 0;
  along(strips, row, [&](int64_t block, uint8_t* group, uint8_t* to) {
    write_block(encoding, blocks[block], group, to, lane);
    for (int64_t spare = lane + 1; spare < end; ++spare) write_block(encoding, {}, group, to, spare);
  });
}

std::vector<Codes> Weight::codes_of(int64_t row) const {
  const Strips strips = strips_of(row);
  row -= strips.first_row;
  std::vector<Codes> codes(blocks_);
  along(strips, row, [&](int64_t block, const uint8_t* group, const uint8_t* from) {
    codes[block] = read_block(kEncodings[strips.encoding], group, from, row % kStripRows);
  });
  return codes;
}

void Weight::read_row(int64_t row, float* out) const {
  int64_t place = 0;
  for (const Codes& block : codes_of(row)) {
    for (int64_t i = 0; i < kBlockWidth; ++i, ++place) {
      const int64_t col = order_ != nullptr ? order_[place] : place;
      if (col < 0 || col >= cols_) continue;
      out[col] = block.scales[i / 16] * static_cast<float>(block.codes[i] - block.zero) + block.offset;
    }
  }
}

}  // namespace flashcomm::packed
