#include "comm/transport/fault_board.h"

#include <cstring>
#include <thread>

#include "common/fault.h"
#include "common/host.h"

namespace flashcomm {
namespace {

std::string key_of(int rank) {
  return "fault/" + std::to_string(rank);
}

}  // namespace

void FaultBoard::begin(const Signature& call) {
  call_ = call;
  for (int peer = 0; peer < size_ && last_skipped_ > begun_; ++peer) {
    await(peer, "to fail as well, before " + describe(call), [&] {
      const bool has_skipped = read(peer).last >= last_skipped_;
      check();
      return has_skipped;
    });
  }
  joined_ = begun_ = call.number;
}

void FaultBoard::check() {
  Notice earliest{.first = Notice::kForEver};
  int culprit = -1;
  for (int peer = 0; peer < size_; ++peer) {
    const Notice notice = peer == rank_ ? Notice{} : read(peer);
    if (notice.last > last_skipped_ && notice.first <= call_.number && notice.first < earliest.first) {
      earliest = notice;
      culprit = peer;
    }
  }
  if (culprit < 0) return;
  const bool has_aborted = earliest.last == Notice::kForEver;
  const std::string cause = has_aborted ? earliest.text : describe_refusal(culprit, call_, earliest.text);
  abort(call_.number, cause);
  throw GroupFault(cause, /*is_hearsay=*/has_aborted);
}

// Two keys a rank are enough: one that has seen everyone's value of a round knows that all have read the round before.
std::vector<std::vector<uint8_t>> FaultBoard::all_gather(std::vector<uint8_t> mine) {
  const auto key = [slot = ++round_ % 2](int rank) { return c10::str("value/", rank, "/", slot); };
  std::vector<std::vector<uint8_t>> all(size_, mine);
  mine.push_back(round_);
  store_->set(key(rank_), mine);
  for (int peer = 0; peer < size_; ++peer) {
    if (peer == rank_) continue;
    await(peer, "to make " + describe(call_), [&] {
      all[peer] = store_->check({key(peer)}) ? store_->get(key(peer)) : std::vector<uint8_t>();
      if (all[peer].size() == mine.size() && all[peer].back() == round_) return true;
      check();
      return false;
    });
    all[peer].pop_back();
  }
  return all;
}

void FaultBoard::skip(uint64_t number, const std::string& error) {
  if (last_skipped_ == 0 || number != last_skipped_ + 1) first_skipped_ = number;
  last_skipped_ = number;
  if (joined_ == number && number > 0) --joined_;
  post(first_skipped_, last_skipped_, error);
}

bool FaultBoard::abort(uint64_t number, const std::string& cause) {
  return post(number, Notice::kForEver, cause);
}

void FaultBoard::await_aborts() {
  for (int peer = 0; peer < size_; ++peer) {
    await(peer, "to give up its call too", [&] { return read(peer).last == Notice::kForEver; });
    if (read(peer).begun != begun_) throw GroupFault("the ranks failed in different calls");
  }
}

bool FaultBoard::post(uint64_t first, uint64_t last, const std::string& text) {
  const std::scoped_lock lock(posting_);
  // An abort stands, but may be moved to an earlier call.
  if (store_is_lost_ || (aborted_from_ && *aborted_from_ <= first)) return !store_is_lost_;
  if (aborted_from_) last = Notice::kForEver;
  if (last == Notice::kForEver) aborted_from_ = first;
  Notice notice{first, last, begun_};
  text.copy(notice.text, sizeof notice.text - 1);
  std::vector<uint8_t> bytes(sizeof notice);
  std::memcpy(bytes.data(), &notice, sizeof notice);
  try {
    store_->set(key_of(rank_), bytes);
  } catch (const std::exception&) {
    store_is_lost_ = true;
  }
  return !store_is_lost_;
}

FaultBoard::Notice FaultBoard::read(int rank) {
  Notice notice;
  try {
    if (const std::string key = key_of(rank); !store_is_lost_ && store_->check({key})) {
      const std::vector<uint8_t> bytes = store_->get(key);
      if (bytes.size() == sizeof notice) std::memcpy(&notice, bytes.data(), sizeof notice);
    }
  } catch (const std::exception&) {  // the process that served it has ended
    store_is_lost_ = true;
  }
  return notice;
}

void FaultBoard::await(int peer, const std::string& what, const std::function<bool()>& is_done) {
  using namespace std::chrono_literals;
  const auto start = std::chrono::steady_clock::now();
  for (auto pause = 50us; !is_done(); pause = std::min(2 * pause, 50'000us)) {
    if (store_is_lost_) throw GroupFault("the group's store has gone, so the ranks cannot agree to go on");
    const auto timeout = timeout_();
    if (std::chrono::floor<std::chrono::milliseconds>(std::chrono::steady_clock::now() - start) >= timeout) {
      throw GroupFault(c10::str("timed out after ", timeout.count(), " ms waiting for rank ", peer, " ", what));
    }
    check_interrupt();
    std::this_thread::sleep_for(pause);
  }
}

}  // namespace flashcomm
