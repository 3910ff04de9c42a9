#include "common/rows.h"

#include <gtest/gtest.h>

namespace flashcomm {
namespace {

TEST(Rows, PerRank) {
  EXPECT_EQ(rows_per_rank<int64_t>(0, 4, 16), 0);
  EXPECT_EQ(rows_per_rank<int64_t>(1, 4, 1), 1);
  EXPECT_EQ(rows_per_rank<int64_t>(16, 2, 16), 16);
  EXPECT_EQ(rows_per_rank<int64_t>(32, 2, 16), 16);
  EXPECT_EQ(rows_per_rank<int64_t>(33, 2, 16), 32);
}

TEST(Rows, EvenPiecesNeverPassTheirLimit) {
  EXPECT_EQ(even_piece(1025, 1024, 16), 528);
  for (int64_t total = 0; total < 200; ++total) {
    for (int64_t limit = 1; limit < 70; ++limit) {
      const int64_t piece = even_piece(total, limit, 16);
      ASSERT_GE(piece, 1);
      ASSERT_LE(piece, limit) << total;
    }
  }
}

}  // namespace
}  // namespace flashcomm
