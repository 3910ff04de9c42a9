#include "comm/backends/shm/channel.h"

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <climits>
#include <random>

#include "common/fault.h"
#include "common/host.h"
#include "common/rows.h"

namespace flashcomm::shm {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

// A wait spins, then yields (which is what helps when ranks outnumber cores), then sleeps between checks.
constexpr auto kSpinTime = 2us;
constexpr auto kYieldTime = 2ms;
constexpr timespec kSleepTime = {.tv_sec = 0, .tv_nsec = 20'000'000};

constexpr int64_t kPage = 4096;

enum : uint32_t { kWorking, kBreaking, kBroken };

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

void futex(std::atomic<uint32_t>& word, int operation, uint32_t value, const timespec* timeout = nullptr) {
  syscall(SYS_futex, &word, operation, value, timeout, nullptr, 0);
}

// Differs between processes, forked ones and those of other PID namespaces included.
uint64_t process_id() {
  static const uint64_t salt = std::random_device()();
  return salt << 32 | static_cast<uint32_t>(getpid());
}

}  // namespace

struct alignas(128) Channel::Shared {
  std::atomic<uint32_t> state;
  char cause[1020];
};

struct alignas(128) Channel::Mailbox {
  // One cache line a round, so that a peer learns of the round and of the call in one miss.
  struct alignas(128) Round {
    std::atomic<uint32_t> number;
    Signature call;
  };
  static_assert(sizeof(uint64_t) + sizeof(Signature) <= 64);
  Round rounds[2];
  alignas(128) std::atomic<uint32_t> sleepers;
  std::atomic<uint64_t> skipped_call;
  std::atomic<bool> left;
  uint64_t process;
  std::atomic<char> skipped_error[256];
};

size_t Channel::segment_bytes(int size, int64_t capacity) {
  const auto header = static_cast<int64_t>(sizeof(Shared) + size * sizeof(Mailbox));
  return ceil_div(header, kPage) * kPage + 2 * capacity * size;
}

Channel::Channel(std::shared_ptr<const Segment> segment, int rank, int size, Timeout timeout, std::vector<int> names)
    : segment_(std::move(segment)),
      rank_(rank),
      size_(size),
      capacity_(static_cast<int64_t>(segment_->size() - segment_bytes(size, 0)) / 2 / size),
      shared_(reinterpret_cast<Shared*>(segment_->data())),
      mailboxes_(reinterpret_cast<Mailbox*>(shared_ + 1)),
      areas_(segment_->data() + segment_bytes(size, 0)),
      timeout_(std::move(timeout)),
      names_(std::move(names)) {
  mailboxes_[rank_].process = process_id();
  segment_->lock_rank(rank_);
}

Channel::~Channel() {
  // A forked child that exits must not mark its parent as gone.
  if (mailboxes_[rank_].process == process_id()) mailboxes_[rank_].left.store(true, std::memory_order_release);
}

void Channel::begin_call(const Signature& signature) {
  check_not_broken();
  signature_ = signature;
  round_before_call_ = round_;
}

std::byte* Channel::area() const {
  return areas_ + (round_ + 1) % 2 * capacity_ * size_;
}

void Channel::exchange() {
  Mailbox& mine = mailboxes_[rank_];
  Mailbox::Round& round = mine.rounds[++round_ % 2];
  round.call = signature_;
  // Sequentially consistent, as in wait_for: either the sleeper sees this round or this rank sees the sleeper.
  round.number.store(round_);
  if (mine.sleepers.load() != 0) futex(round.number, FUTEX_WAKE, INT_MAX);

  for (int peer = 0; peer < size_; ++peer) {
    if (!has_published(peer)) wait_for(peer);
  }
  compare_calls();
}

bool Channel::has_published(int peer) const {
  return mailboxes_[peer].rounds[round_ % 2].number.load(std::memory_order_acquire) == round_;
}

bool Channel::is_round_complete() const {
  for (int peer = 0; peer < size_; ++peer) {
    if (!has_published(peer)) return false;
  }
  return true;
}

void Channel::wait_for(int peer) {
  const auto start = Clock::now();
  Mailbox& theirs = mailboxes_[peer];
  while (!has_published(peer)) {
    const auto waited = Clock::now() - start;
    if (waited < kSpinTime) {
      relax();
    } else if (waited < kYieldTime) {
      sched_yield();
    } else {
      std::atomic<uint32_t>& number = theirs.rounds[round_ % 2].number;
      theirs.sleepers.fetch_add(1);
      if (const uint32_t seen = number.load(); seen != round_) futex(number, FUTEX_WAIT, seen, &kSleepTime);
      theirs.sleepers.fetch_sub(1);
      if (!has_published(peer)) check_peer(peer, waited);
    }
  }
}

// Why `peer` takes no further part in this call; empty if it still may.
std::string Channel::failure_of(int peer) const {
  const Mailbox& theirs = mailboxes_[peer];
  const auto gone = [&](const char* how) {
    return "rank " + std::to_string(name(peer)) + how + (has_published(peer) ? " during " : " before ") +
           describe(signature_);
  };
  if (theirs.left.load(std::memory_order_acquire)) return gone(" left the group");
  if (theirs.process != process_id() && !segment_->is_rank_locked(peer)) return gone(" died or exited");
  if (theirs.skipped_call.load(std::memory_order_acquire) >= signature_.number)
    return describe_refusal(name(peer), signature_, skipped_error_of(peer));
  return {};
}

// Throws if the round, which still lacks `peer`, cannot end well.
void Channel::check_peer(int peer, Clock::duration waited) {
  // In this order: a rank may break the channel just after it has completed this round.
  if (shared_->state.load(std::memory_order_acquire) == kBroken && !is_round_complete()) check_not_broken();
  for (int other = 0; other < size_; ++other) {
    const std::string failure = failure_of(other);
    // A rank may go once its last round is complete. One that goes earlier will never read the result.
    if (!failure.empty() && !(has_published(other) && has_published(peer))) fail(failure);
  }
  if (const auto timeout = timeout_(); std::chrono::floor<std::chrono::milliseconds>(waited) >= timeout) {
    fail("timed out after " + std::to_string(timeout.count()) + " ms waiting for rank " + std::to_string(name(peer)) +
         " to join " + describe(signature_));
  }
  check_interrupt();
}

void Channel::compare_calls() {
  const Signature& first = mailboxes_[0].rounds[round_ % 2].call;
  for (int peer = 1; peer < size_; ++peer) {
    const Signature& other = mailboxes_[peer].rounds[round_ % 2].call;
    if (first == other) continue;
    std::string cause = describe_mismatch(name(0), first, name(peer), other);
    const int ahead = first.number > other.number ? 0 : peer;
    if (mailboxes_[ahead].skipped_call.load(std::memory_order_acquire) >= std::min(first.number, other.number)) {
      cause += "; rank " + std::to_string(name(ahead)) + " had failed: " + skipped_error_of(ahead);
    }
    fail(cause);
  }
}

void Channel::skip_call(uint64_t number, const std::string& error) {
  Mailbox& mine = mailboxes_[rank_];
  for (size_t i = 0; i < std::size(mine.skipped_error); ++i) {
    mine.skipped_error[i].store(i < error.size() ? error[i] : '\0', std::memory_order_relaxed);
  }
  mine.skipped_call.store(number, std::memory_order_release);
}

std::string Channel::skipped_error_of(int rank) const {
  std::string error;
  for (const std::atomic<char>& stored : mailboxes_[rank].skipped_error) {
    if (const char letter = stored.load(std::memory_order_relaxed); letter != '\0') error += letter;
  }
  return error;
}

void Channel::break_with(const std::string& cause) {
  uint32_t expected = kWorking;
  if (!shared_->state.compare_exchange_strong(expected, kBreaking)) return;
  cause.copy(shared_->cause, sizeof shared_->cause - 1);
  shared_->state.store(kBroken, std::memory_order_release);
}

void Channel::check_not_broken() const {
  if (shared_->state.load(std::memory_order_acquire) == kBroken) throw broken_group(shared_->cause);
}

void Channel::fail(const std::string& cause) {
  // A peer that left after an error is a consequence; report the cause.
  check_not_broken();
  break_with(cause);
  throw GroupFault(cause);
}

}  // namespace flashcomm::shm
