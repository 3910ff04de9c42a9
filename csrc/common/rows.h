// Row arithmetic: how T tokens are dealt out to the ranks of a group.
#pragma once

#include <algorithm>
#include <cstdint>

namespace flashcomm {

// `Int` is int64_t or c10::SymInt.
template <typename Int>
Int ceil_div(const Int& value, int64_t divisor) {
  return (value + (divisor - 1)) / divisor;
}

// R: the rows that each rank holds. Rank r holds rows r*R to (r+1)*R, and those past T are padding.
template <typename Int>
Int rows_per_rank(const Int& tokens, int64_t group_size, int64_t align) {
  return ceil_div(tokens, group_size * align) * align;
}

// How many of the `count` rows that start at `first` are tokens and not padding.
inline int64_t real_rows(int64_t tokens, int64_t first, int64_t count) {
  return std::clamp<int64_t>(tokens - first, 0, count);
}

// The size of each piece when `total` is cut into as few pieces of at most `limit` as possible, as evenly as pieces
// of whole `unit`s allow.
inline int64_t even_piece(int64_t total, int64_t limit, int64_t unit = 1) {
  if (total <= limit) return std::max<int64_t>(total, 1);
  if (limit < unit) return limit;
  return ceil_div(ceil_div(total, ceil_div(total, limit / unit * unit)), unit) * unit;
}

// A rectangle of a matrix.
struct Tile {
  int64_t row = 0;
  int64_t rows = 0;
  int64_t col = 0;
  int64_t cols = 0;
};

}  // namespace flashcomm
