// The shm protocol, with threads for ranks. They share one mapping, so that ThreadSanitizer sees every access.
#include <gtest/gtest.h>

#include <cmath>
#include <cstring>
#include <deque>
#include <thread>
#include <vector>

#include "comm/backends/shm/collectives.h"
#include "comm/backends/shm/fd_socket.h"

namespace flashcomm::shm {
namespace {

using namespace std::chrono_literals;

// Runs `body` on every rank, over a segment so small that most calls take many rounds. Returns each rank's error.
std::vector<std::string> on_ranks(int size, const std::function<void(Channel&)>& body,
                                  std::chrono::milliseconds timeout = 60s, int64_t capacity = 4096) {
  const auto segment = std::make_shared<Segment>(Segment::create(Channel::segment_bytes(size, capacity)));
  std::deque<Channel> channels;
  for (int rank = 0; rank < size; ++rank) channels.emplace_back(segment, rank, size, [=] { return timeout; });

  std::vector<std::string> errors(size);
  std::vector<std::thread> threads;
  threads.reserve(size);
  for (Channel& channel : channels) {
    threads.emplace_back([&] {
      try {
        body(channel);
      } catch (const std::runtime_error& error) {
        errors[channel.rank()] = error.what();
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  return errors;
}

float partial_of(int rank, int64_t row, int64_t col) {
  return static_cast<float>((row * 31 + col * 7) % 1000 * (rank + 1));
}

void check_sum(Channel& channel, int64_t tokens, int64_t cols, bool scatter, bool compute_bound) {
  const int64_t rows = scatter ? rows_per_rank(tokens, channel.size(), 2) : tokens;
  std::vector<float> out(rows * cols, -1), bias(cols, 0.5F);
  const auto produce = [&](const Tile& tile, kernels::Output to) {
    for (int64_t i = 0; i < tile.rows * tile.cols; ++i) {
      const int64_t row = i / tile.cols, col = i % tile.cols;
      *static_cast<float*>(to.from(row, col).data) = partial_of(channel.rank(), tile.row + row, tile.col + col);
    }
  };
  const Reduction job{
      tokens, cols, Dtype::kFloat32, produce, compute_bound, kernels::best().sum, bias.data(), {out.data(), cols}};
  channel.begin_call(Signature{.tokens = tokens, .cols = cols, .number = 1});
  scatter ? reduce_scatter(channel, job, rows) : all_reduce(channel, job);

  for (int64_t i = 0; i < rows * cols; ++i) {
    const int64_t row = i / cols + (scatter ? channel.rank() * rows : 0);
    float total = 0.5F;
    for (int rank = 0; rank < channel.size(); ++rank) total += partial_of(rank, row, i % cols);
    ASSERT_EQ(out[i], row < tokens ? total : 0) << tokens << " x " << cols << " at " << i;
  }
}

// A job that sums the ranks' `partials`, which it fills in, into `out`.
Reduction sum_of(Channel& channel, std::vector<float>& partials, int64_t cols, std::vector<float>& out) {
  for (int64_t i = 0; i < std::ssize(partials); ++i) partials[i] = partial_of(channel.rank(), i / cols, i % cols);
  const kernels::Input source{partials.data(), cols};
  const auto copy = [source](const Tile& tile, kernels::Output to) {
    kernels::best().sum(
        {.first_part = source.from(tile.row, tile.col), .out = to, .rows = tile.rows, .cols = tile.cols});
  };
  channel.begin_call(Signature{.cols = cols, .number = 1});
  return {.tokens = std::ssize(partials) / cols,
          .cols = cols,
          .produce = copy,
          .sum = kernels::best().sum,
          .out = {out.data(), cols},
          .source = source};
}

float total_of(const Channel& channel, int64_t row, int64_t col) {
  return partial_of(channel.size() * (channel.size() + 1) / 2 - 1, row, col);
}

void check_in_place(Channel& channel, int64_t tokens, int64_t cols) {
  std::vector<float> x(tokens * cols);
  all_reduce(channel, sum_of(channel, x, cols, x));
  for (int64_t i = 0; i < tokens * cols; ++i) ASSERT_EQ(x[i], total_of(channel, i / cols, i % cols)) << i;
}

thread_local int64_t rows_normed = 0;

// Returns how many rows this rank normed.
int64_t check_norm(Channel& channel, int64_t tokens, int64_t cols, bool compute_bound) {
  std::vector<float> x(tokens * cols), residual(x.size()), out(x.size(), -1), added(x.size(), -1), weight(cols, 0.5F);
  for (int64_t i = 0; i < tokens * cols; ++i) residual[i] = static_cast<float>(i % 977);
  Reduction job = sum_of(channel, x, cols, out);
  job.compute_bound = compute_bound;
  if (compute_bound) job.source = {};
  job.norm = {{residual.data(), cols}, weight.data(), {added.data(), cols}, 1};
  job.sum_and_norm = [](const kernels::Sum& sum, const kernels::AddNorm& norm) {
    rows_normed += sum.rows;
    kernels::best().sum_and_norm(sum, norm);
  };
  rows_normed = 0;
  all_reduce(channel, job);

  int64_t wrong = 0;
  for (int64_t row = 0; row < tokens; ++row) {
    double squares = 0;
    for (int64_t i = row * cols; i < (row + 1) * cols; ++i) {
      wrong += added[i] != total_of(channel, row, i % cols) + residual[i];
      squares += double{added[i]} * added[i];
    }
    const double factor = 0.5 / std::sqrt(squares / static_cast<double>(cols) + 1);
    for (int64_t i = row * cols; i < (row + 1) * cols; ++i) wrong += !(std::abs(out[i] - added[i] * factor) < 1e-4);
  }
  EXPECT_EQ(wrong, 0) << tokens << " x " << cols;
  return rows_normed;
}

void check_gather(Channel& channel, int64_t total) {
  const int64_t share = rows_per_rank(total, channel.size(), 8);
  std::vector<std::byte> whole(share * channel.size()), out(total);
  for (size_t i = 0; i < whole.size(); ++i) whole[i] = static_cast<std::byte>(i % 251);
  channel.begin_call(Signature{.op = Op::kAllGather, .tokens = total, .number = 1});
  all_gather(channel,
             {whole.data() + channel.rank() * share, share, total, copy_step(channel),
              [&](int64_t offset, const std::byte* data, int64_t bytes) { std::memcpy(&out[offset], data, bytes); }});
  whole.resize(total);
  EXPECT_EQ(out, whole);
}

class GroupOf : public testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(Shm, GroupOf, testing::Values(1, 2, 3, 4, 8));

TEST_P(GroupOf, MixedCallsOfAnySize) {
  const auto calls = [](Channel& channel) {
    for (const auto& [tokens, cols] : {std::pair{0, 5}, {5, 0}, {1, 1}, {3, 2500}, {101, 257}, {700, 3}}) {
      for (int variant = 0; variant < 4; ++variant) check_sum(channel, tokens, cols, variant % 2 == 0, variant < 2);
      check_gather(channel, int64_t{tokens} * cols);
    }
  };
  for (const int64_t capacity : {4096, 1 << 17}) {
    EXPECT_EQ(on_ranks(GetParam(), calls, 60s, capacity), std::vector<std::string>(GetParam()));
  }
}

// The shapes give one tile and several, whole rows and cut ones, and sums in one step and in two.
TEST_P(GroupOf, SumsInPlaceAndWithANorm) {
  const auto calls = [](Channel& channel) {
    for (const auto& [tokens, cols] : {std::pair{0, 5}, {1, 1}, {1, 140001}, {2, 9000}, {67, 2003}}) {
      check_in_place(channel, tokens, cols);
      for (const bool compute_bound : {false, true}) check_norm(channel, tokens, cols, compute_bound);
    }
  };
  for (const int64_t capacity : {1 << 14, 1 << 20}) {
    EXPECT_EQ(on_ranks(GetParam(), calls, 60s, capacity), std::vector<std::string>(GetParam()));
  }
}

TEST_P(GroupOf, WithManyRowsARankNormsOnlyItsOwn) {
  const auto calls = [](Channel& channel) {
    EXPECT_EQ(check_norm(channel, 3, 64, false), 3);
    EXPECT_EQ(check_norm(channel, 240, 600, false), 240 / channel.size());
  };
  EXPECT_EQ(on_ranks(GetParam(), calls, 60s, 1 << 20), std::vector<std::string>(GetParam()));
}

TEST_P(GroupOf, RanksThatStallAreWaitedFor) {
  const auto calls = [](Channel& channel) {
    for (int call = 0; call < 300; ++call) {
      if ((call * 7 + channel.rank()) % 97 == 0)
        std::this_thread::sleep_for(4ms);  // long enough to send peers to sleep
      check_sum(channel, 1 + call % 5, 16, call % 2 == 0, false);
    }
  };
  EXPECT_EQ(on_ranks(GetParam(), calls), std::vector<std::string>(GetParam()));
}

TEST(Shm, EveryRankSeesADisagreement) {
  const auto call = [](Channel& channel) { check_sum(channel, channel.rank() == 2 ? 9 : 8, 4, false, false); };
  for (const std::string& error : on_ranks(3, call)) {
    EXPECT_NE(error.find("rank 0 called all_reduce(8 rows"), std::string::npos) << error;
    EXPECT_NE(error.find("rank 2 called all_reduce(9 rows"), std::string::npos) << error;
  }
}

TEST(Shm, ARankThatNeverCallsTimesOut) {
  const auto call = [](Channel& channel) {
    if (channel.rank() == 1) return;
    channel.begin_call(Signature{.number = 1});
    channel.exchange();
  };
  EXPECT_NE(on_ranks(2, call, 50ms)[0].find("timed out after 50 ms waiting for rank 1"), std::string::npos);
}

TEST(Shm, ARefusedCallFailsThePeers) {
  const auto call = [](Channel& channel) {
    channel.rank() == 1 ? channel.skip_call(1, "a bad argument") : check_sum(channel, 8, 4, false, false);
  };
  const std::vector errors = on_ranks(3, call);
  for (const int rank : {0, 2}) EXPECT_NE(errors[rank].find("as call 1: a bad argument"), std::string::npos);
}

TEST(Shm, ABreakInMidStreamReachesEveryRank) {
  const auto calls = [](Channel& channel) {
    for (int call = 0;; ++call) {
      if (call == 50 && channel.rank() == 2) channel.break_with("the cause");
      check_sum(channel, 40, 100, call % 2 == 0, false);
    }
  };
  for (const std::string& error : on_ranks(4, calls)) EXPECT_TRUE(error.ends_with("new one: the cause")) << error;
}

TEST(FdSocket, TakesOnlyTheAnnouncedFile) {
  const std::string name = unique_name();
  const FdSocket receiver(name);
  const Segment stray = Segment::create(4096), ours = Segment::create(8192);
  FdSocket::send(stray.file(), name);
  FdSocket::send(ours.file(), name);
  const Segment received(receiver.receive(inode_of(ours.file())));
  ours.data()[5000] = std::byte{7};
  EXPECT_EQ(received.data()[5000], std::byte{7});
  EXPECT_THROW(receiver.receive(inode_of(ours.file())), std::system_error);
  EXPECT_THROW(FdSocket::send(ours.file(), unique_name()), std::system_error);
}

}  // namespace
}  // namespace flashcomm::shm
