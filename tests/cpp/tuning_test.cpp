#include "common/tuning.h"

#include <gtest/gtest.h>

#include "common/fc1_rule.h"

namespace flashcomm {
namespace {

const Tuning kTuning{.routes = {{Op::kMmAllReduce, "float32", 512, 64, 1, true, CommMode::kAiCpu, 2},
                                {Op::kMmAllReduce, "float32", 512, 64, 64, false},
                                {Op::kMmAllReduce, "float32", 4096, 64, 64, true, CommMode::kAuto, 16}}};

// The chunks of a fused route; 0 for an unfused one; -1 if the profile is silent.
int outcome(Call call, std::string_view dtype = "float32") {
  return !kTuning.apply(call, dtype) ? -1 : call.fusion == Fusion::kOn ? call.chunks : 0;
}

TEST(Tuning, TakesTheNearestMeasurement) {
  EXPECT_EQ(outcome({.op = Op::kMmAllReduce, .tokens = 7, .cols = 64, .all_shards = 512}), 2);
  EXPECT_EQ(outcome({.op = Op::kMmAllReduce, .tokens = 9, .cols = 64, .all_shards = 512}), 0);
  EXPECT_EQ(outcome({.op = Op::kMmAllReduce, .tokens = 40, .cols = 64, .all_shards = 4000}), 16);
}

TEST(Tuning, IsSilentFarOutsideTheMeasuredRange) {
  EXPECT_EQ(outcome({.op = Op::kMmAllReduce, .tokens = 128, .cols = 64, .all_shards = 512}), 0);
  EXPECT_EQ(outcome({.op = Op::kMmAllReduce, .tokens = 129, .cols = 64, .all_shards = 512}), -1);
  EXPECT_EQ(outcome({.op = Op::kMmAllReduce, .tokens = 1, .cols = 64, .all_shards = 4000}), -1);
  EXPECT_EQ(outcome({.op = Op::kMmAllReduce, .tokens = 64, .cols = 64, .all_shards = 9000}), -1);
  EXPECT_EQ(outcome({.op = Op::kMmAllReduce, .tokens = 64, .cols = 64, .wire = Wire::kInt8}), -1);
  EXPECT_EQ(kTuning.reach(), 128);
}

TEST(Tuning, AMatmulWithANormFollowsThatWithout) {
  EXPECT_EQ(outcome({.op = Op::kMmAllReduceNorm, .tokens = 7, .cols = 64, .all_shards = 512}), 2);
  EXPECT_EQ(outcome({.op = Op::kAllReduceNorm, .tokens = 7, .cols = 64}), -1);
}

TEST(Tuning, NeverReadsTheRanksOwnShard) {
  for (const int64_t shard : {0, 256, 4096}) {
    EXPECT_EQ(outcome({.op = Op::kMmAllReduce, .tokens = 64, .cols = 64, .shard = shard}), 0);
  }
}

TEST(Tuning, IsSilentOnOtherCallsAndExplicitChoices) {
  EXPECT_EQ(outcome({.op = Op::kMmReduceScatter, .tokens = 1, .cols = 64}), -1);
  EXPECT_EQ(outcome({.op = Op::kMmAllReduce, .tokens = 1, .cols = 65}), -1);
  EXPECT_EQ(outcome({.op = Op::kMmAllReduce, .tokens = 1, .cols = 64}, "bfloat16"), -1);
  EXPECT_EQ(outcome({.op = Op::kMmAllReduce, .tokens = 1, .cols = 64, .fusion = Fusion::kOff}), -1);
  Call call{.op = Op::kMmAllReduce, .tokens = 1, .cols = 64, .comm_mode = CommMode::kCcu};
  ASSERT_TRUE(kTuning.apply(call, "float32"));
  EXPECT_EQ(call.comm_mode, CommMode::kCcu);
}

TEST(Fc1Rule, AProfileDecidesWithinItsReachAndTheDefaultBeyond) {
  for (const int64_t threshold : {int64_t{0}, int64_t{40}, int64_t{500}, Thresholds::kNever}) {
    for (const int64_t reach : {int64_t{39}, int64_t{40}, int64_t{255}, int64_t{256}, Thresholds::kNever}) {
      const Fc1Rule rule = fc1_rule({.group_size = 3}, [&] { return Thresholds{.fc1 = threshold, .reach = reach}; });
      for (int64_t tokens = 0; tokens < 600; ++tokens) {
        ASSERT_EQ(rule.at(tokens).enabled, tokens >= (tokens <= reach ? threshold : 256))
            << tokens << " tokens, from " << threshold << " to " << reach;
      }
    }
  }
}

}  // namespace
}  // namespace flashcomm
