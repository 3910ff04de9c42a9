// Both sides of every bound in the Ascend contract.
#include "comm/backends/ascend/contract.h"

#include <gtest/gtest.h>

#include <functional>
#include <string>

namespace flashcomm::ascend {
namespace {

using enum Chip;
using enum CommMode;
constexpr Op kScatter = Op::kMmReduceScatter, kGather = Op::kAllGatherMm, kAllReduce = Op::kMmAllReduce;

// A call that every mode allows, to be changed one fact at a time.
class Case {
 public:
  Case(Chip chip, Op op, CommMode mode = kAuto) {
    request_ = {.platform = {chip, version(9, 1, 0), version(9, 1, 0), 200, true}, .ranks = 8};
    request_.call = {op, 2048, 256, 512, 512, false, Fusion::kOn, mode};
  }

  Case with(const std::function<void(Request&)>& change) const {
    Case changed = *this;
    change(changed.request_);
    return changed;
  }
  Case ranks(int64_t count) const {
    return with([=](Request& r) { r.ranks = count; });
  }
  Case k(int64_t size) const {
    return with([=](Request& r) { (gathers(r.call.op) ? r.call.cols : r.call.shard) = size; });
  }
  Case n(int64_t size) const {
    return with([=](Request& r) { (gathers(r.call.op) ? r.call.shard : r.call.cols) = size; });
  }
  Case tokens(int64_t count) const {
    return with([=](Request& r) { r.call.tokens = count, r.call.local_rows = (count + r.ranks - 1) / r.ranks; });
  }
  Case type(Type type) const {
    return with([=](Request& r) { r.type = type; });
  }
  Case nz() const {
    return with([](Request& r) { r.nz_weight = true; });
  }
  Case links(Links links) const {
    return with([=](Request& r) { r.platform.links = links; });
  }
  Case ops_transformer(int64_t release) const {
    return with([=](Request& r) { r.platform.ops_transformer = release; });
  }
  Case ccu_scheduling() const {
    return with([](Request& r) { r.platform.ccu_scheduling = true; });
  }
  Case automatic() const {
    return with([](Request& r) { r.call.fusion = Fusion::kAuto; });
  }

  // The mode that the call is launched with, or "refused", or "declined" by auto.
  std::string outcome() const {
    const Decision decision = decide(request_);
    return decision.route.fused ? name_of(decision.route.comm_mode) : decision.refused ? "refused" : "declined";
  }
  std::string reason() const { return decide(request_).route.reason; }

 private:
  Request request_;
};

// The outcomes of the modes auto, aiv, ai_cpu, ccu and none.
std::string by_mode(Chip chip, Op op) {
  std::string outcomes;
  for (const CommMode mode : {kAuto, kAiv, kAiCpu, kCcu, kNone}) outcomes += Case(chip, op, mode).outcome() + " ";
  return outcomes;
}

// The group sizes up to 130 at which a call is fused.
std::vector<int64_t> fused_sizes(const Case& call) {
  std::vector<int64_t> sizes;
  for (int64_t ranks = 1; ranks <= 130; ++ranks) {
    if (call.ranks(ranks).outcome() != "refused") sizes.push_back(ranks);
  }
  return sizes;
}

class Sharded : public testing::TestWithParam<Op> {};
INSTANTIATE_TEST_SUITE_P(Contract, Sharded, testing::Values(kScatter, kGather));

TEST_P(Sharded, Modes) {
  EXPECT_EQ(by_mode(kA2, GetParam()), "aiv aiv ai_cpu refused none ");
  EXPECT_EQ(by_mode(kA3, GetParam()), "aiv aiv ai_cpu refused none ");
  EXPECT_EQ(by_mode(kA5, GetParam()), "ai_cpu refused ai_cpu ccu none ");
  EXPECT_EQ(by_mode(kUnknown, GetParam()), "refused refused refused refused refused ");
}

TEST_P(Sharded, GroupSizes) {
  using Sizes = std::vector<int64_t>;
  EXPECT_EQ(fused_sizes({kA2, GetParam()}), (Sizes{2, 4, 8}));
  EXPECT_EQ(fused_sizes({kA3, GetParam()}), (Sizes{2, 4, 8}));
  EXPECT_EQ(fused_sizes({kA3, GetParam(), kAiCpu}), (Sizes{2, 4, 8, 16, 32}));
  EXPECT_EQ(fused_sizes({kA5, GetParam()}), (Sizes{2, 4, 8, 16, 32}));
  EXPECT_EQ(Case(kA3, GetParam(), kAiv).ranks(16).outcome(), "refused");
}

TEST_P(Sharded, K) {
  for (const Chip chip : {kA2, kA3, kA5}) {
    const Case call(chip, GetParam(), kAiCpu);
    EXPECT_EQ(call.k(255).outcome(), "refused");
    EXPECT_EQ(call.k(256).outcome(), "ai_cpu");
    EXPECT_EQ(call.k(65534).outcome(), "ai_cpu");
    EXPECT_EQ(call.k(65535).outcome(), "refused");
  }
  EXPECT_TRUE(Case(kA2, GetParam()).k(128).reason().starts_with("K must be from 256"));
}

TEST_P(Sharded, Types) {
  for (const Chip chip : {kA2, kA3}) {
    EXPECT_EQ(Case(chip, GetParam()).type(Type::kBFloat16).outcome(), "aiv");
    EXPECT_EQ(Case(chip, GetParam()).type(Type::kInt8).outcome(), "aiv");
    EXPECT_EQ(Case(chip, GetParam(), kAiCpu).type(Type::kInt8).outcome(), "refused");
    EXPECT_EQ(Case(chip, GetParam()).type(Type::kOther).outcome(), "refused");
  }
  EXPECT_EQ(Case(kA5, GetParam()).type(Type::kInt8).outcome(), "refused");
}

TEST_P(Sharded, AiCpuIsNoSubstituteForAiv) {
  const Case call(kA2, GetParam());
  EXPECT_EQ(call.tokens(1).n(1).outcome(), "aiv");
  EXPECT_EQ(call.tokens(0).outcome(), "refused");
  EXPECT_EQ(call.n(0).outcome(), "refused");
  EXPECT_EQ(call.with([](Request& r) { r.platform.hccl_buffer_mb = 199; }).outcome(), "refused");
  EXPECT_EQ(call.ops_transformer(version(9, 0, 99)).outcome(), "refused");
  EXPECT_EQ(Case(kA2, GetParam(), kAiv).ops_transformer(release_candidate(8, 3, 1)).outcome(), "aiv");
  EXPECT_EQ(Case(kA2, GetParam(), kAiv).ops_transformer(version(8, 2, 0)).outcome(), "refused");
}

TEST_P(Sharded, Links) {
  const Case a2 = Case(kA2, GetParam()).tokens(8192), a3 = Case(kA3, GetParam()).tokens(8192);
  EXPECT_EQ(a2.links(Links::kNetwork).outcome(), "refused");
  EXPECT_EQ(a2.links(Links::kPcie).outcome(), "refused");
  EXPECT_EQ(a2.links(Links::kUnknownInOneHost).outcome(), "aiv");
  EXPECT_EQ(a2.links(Links::kUnknownInOneHost).automatic().outcome(), "declined");
  EXPECT_EQ(a3.links(Links::kUnknownInOneHost).automatic().outcome(), "aiv");
  EXPECT_EQ(a3.links(Links::kNetwork).outcome(), "aiv");
  EXPECT_EQ(a3.links(Links::kNetwork).automatic().outcome(), "declined");
  EXPECT_EQ(Case(kA5, GetParam(), kCcu).links(Links::kNetwork).outcome(), "refused");
  EXPECT_EQ(Case(kA2, kAllReduce).links(Links::kPcie).outcome(), "refused");
}

TEST_P(Sharded, AnA5FollowsHcclsExpansionMode) {
  const Case call = Case(kA5, GetParam()).tokens(8192);
  EXPECT_EQ(call.ccu_scheduling().automatic().outcome(), "ccu");
  EXPECT_EQ(call.automatic().outcome(), "declined");
  EXPECT_EQ(Case(kA5, kAllReduce).ccu_scheduling().outcome(), "ccu");
  EXPECT_EQ(Case(kA2, GetParam()).ccu_scheduling().outcome(), "aiv");
}

TEST(Contract, AllReduce) {
  EXPECT_EQ(by_mode(kA2, kAllReduce), "none refused none refused none ");
  EXPECT_EQ(by_mode(kA3, kAllReduce), "refused refused refused refused refused ");
  EXPECT_EQ(by_mode(kA5, kAllReduce), "none refused ai_cpu ccu none ");
  EXPECT_EQ(fused_sizes({kA2, kAllReduce}), (std::vector<int64_t>{1, 2, 4, 8}));
  EXPECT_EQ(fused_sizes({kA5, kAllReduce}), (std::vector<int64_t>{1, 2, 4, 8, 16, 32, 64}));

  const Case a2(kA2, kAllReduce), int8 = a2.type(Type::kInt8);
  EXPECT_EQ(a2.k(1).outcome(), "none");
  EXPECT_EQ(a2.k(0).outcome(), "refused");
  EXPECT_EQ(a2.k(2147483647).outcome(), "none");
  EXPECT_EQ(a2.k(2147483648).outcome(), "refused");
  EXPECT_EQ(int8.k(65535).outcome(), "none");
  EXPECT_EQ(int8.k(65536).outcome(), "refused");
  EXPECT_EQ(Case(kA5, kAllReduce).tokens(0).outcome(), "none");

  const auto old_torch_npu = [](Request& r) { r.platform.all_reduce_takes_mode = false; };
  EXPECT_EQ(Case(kA5, kAllReduce).with(old_torch_npu).outcome(), "none");
  EXPECT_EQ(Case(kA5, kAllReduce, kCcu).with(old_torch_npu).outcome(), "refused");
}

TEST(Contract, WhatAllOpsNeed) {
  for (const Op op : {kScatter, kGather, kAllReduce}) {
    const Case call(kA2, op, kNone);
    EXPECT_EQ(call.with([](Request& r) { r.platform.toolkit = release_candidate(8, 0, 2); }).outcome(), "none");
    EXPECT_EQ(call.with([](Request& r) { r.platform.toolkit = release_candidate(8, 0, 1); }).outcome(), "refused");
    EXPECT_EQ(call.with([](Request& r) { r.plain_strides = false; }).outcome(), "refused");
    // Ranks with unlike shards must give one reason, whichever other bounds their own shards break.
    const Case uneven = call.with([](Request& r) { r.call.uneven_shards = true; });
    EXPECT_EQ(uneven.outcome(), "refused");
    EXPECT_EQ(uneven.k(0).n(0).reason(), uneven.reason());
  }
}

TEST(Contract, NzWeights) {
  EXPECT_EQ(Case(kA3, kScatter).nz().outcome(), "aiv");
  EXPECT_EQ(Case(kA2, kGather).nz().outcome(), "aiv");
  EXPECT_EQ(Case(kA3, kScatter).nz().automatic().outcome(), "declined");
  EXPECT_EQ(Case(kA3, kScatter).nz().type(Type::kInt8).automatic().outcome(), "aiv");
  for (const Case& call :
       {Case(kA3, kScatter, kAiCpu), Case(kA5, kScatter), Case(kA2, kGather, kAiCpu), Case(kA2, kAllReduce)}) {
    EXPECT_EQ(call.nz().outcome(), "refused");
  }
}

TEST(Contract, TotalBytesOnAnA5) {
  EXPECT_EQ(Case(kA5, kScatter).n(1024).tokens(1 << 21).outcome(), "ai_cpu");
  EXPECT_EQ(Case(kA5, kScatter).n(1024).tokens((1 << 21) + 1).outcome(), "refused");
  EXPECT_EQ(Case(kA5, kGather).k(1024).tokens(63 << 17).outcome(), "ai_cpu");
  EXPECT_EQ(Case(kA5, kGather).k(1024).tokens((63 << 17) + 1).outcome(), "refused");
}

TEST(Contract, WhatEarlierCallsSettled) {
  const auto taken = [](Request& r) { r.ai_cpu_taken = true; };
  EXPECT_EQ(Case(kA2, kScatter).with(taken).outcome(), "aiv");
  EXPECT_EQ(Case(kA2, kScatter, kAiCpu).with(taken).outcome(), "refused");
  EXPECT_EQ(Case(kA2, kAllReduce).with(taken).outcome(), "refused");
  EXPECT_EQ(Case(kA3, kScatter, kAiCpu).with(taken).outcome(), "ai_cpu");

  const auto used_ccu = [](Request& r) { r.all_reduce_mode = kCcu; };
  EXPECT_EQ(Case(kA5, kAllReduce).with(used_ccu).outcome(), "ccu");
  EXPECT_EQ(Case(kA5, kAllReduce, kAiCpu).with(used_ccu).outcome(), "refused");
}

TEST(Contract, AutoIsConservative) {
  const Case scatter = Case(kA3, kScatter).automatic(), all_reduce = Case(kA2, kAllReduce).automatic();
  const Case gather = Case(kA3, kGather).automatic(), int8_gather = gather.type(Type::kInt8);
  for (const Case& call : {scatter.tokens(256), scatter.tokens(16383), gather.tokens(8 * 1023 + 1),
                           gather.tokens(32768), int8_gather.tokens(8 * 511 + 1)}) {
    EXPECT_EQ(call.outcome(), "aiv");
  }
  for (const Case& call : {scatter.tokens(255), scatter.tokens(16384), gather.tokens(8184), gather.tokens(32769),
                           int8_gather.tokens(4088), Case(kA3, kScatter, kAiCpu).automatic().ranks(16),
                           all_reduce.tokens(1), all_reduce.tokens(8192), all_reduce.ranks(1)}) {
    EXPECT_EQ(call.outcome(), "declined");
  }
}

TEST(Platform, WorstLink) {
  const auto meshes_of_8 = [](int32_t device) { return device < 8 ? Links::kHccsMesh : Links::kPcie; };
  const auto with_peer = [&](Location peer) {
    return worst_link(std::vector<Location>{{1, 1, 0}, {1, 1, 5}, peer}, 0, meshes_of_8);
  };
  EXPECT_EQ(with_peer({1, 1, 7}), Links::kHccsMesh);
  EXPECT_EQ(with_peer({1, 1, 8}), Links::kPcie);
  EXPECT_EQ(with_peer({2, 1, 7}), Links::kNetwork);
  EXPECT_EQ(with_peer({1, 2, 7}), Links::kUnknownInOneHost);
  EXPECT_EQ(with_peer({1, 1, 5}), Links::kUnknownInOneHost);
}

TEST(Platform, ChipNames) {
  EXPECT_EQ(chip_named("Ascend910B3"), kA2);
  EXPECT_EQ(chip_named("Ascend910B4-1"), kA2);
  EXPECT_EQ(chip_named("Ascend910_9391"), kA3);
  EXPECT_EQ(chip_named("Ascend950PR_9599"), kA5);
  for (const char* other : {"Ascend910B", "Ascend910A", "Ascend310P3", ""}) EXPECT_EQ(chip_named(other), kUnknown);
}

TEST(Platform, VersionsCompare) {
  int64_t previous = 0;
  for (const char* text :
       {"7.0.1", "8.0.T5", "8.0.RC1", "", "8.0.RC3.alpha001", "8.0.0", "8.3.RC1", "9.0.0-beta.2", "9.1.0", "10.0"}) {
    EXPECT_GT(parse_version(text), previous) << text;
    previous = parse_version(text);
  }
  EXPECT_EQ(parse_version("9.1.0"), version(9, 1, 0));
}

TEST(Platform, AGroupGoesByItsLeastRank) {
  const Platform least = Platform{kA2, 5, 1, 200, true}.min_with({kA3, 4, 2, 100, false});
  EXPECT_EQ(least.chip, kUnknown);
  EXPECT_EQ(std::tie(least.toolkit, least.ops_transformer, least.hccl_buffer_mb, least.all_reduce_takes_mode),
            std::make_tuple(4, 1, 100, false));
}

}  // namespace
}  // namespace flashcomm::ascend
