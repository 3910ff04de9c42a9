// The shared-memory protocol.
//
// A call is one or more rounds. In a round each rank writes its part of the round's area, publishes the round's number
// with a release store, and acquires every peer's; then all may read the whole area. Two areas alternate, which is
// enough: a rank that has seen everyone publish round n+1 knows that all have finished reading round n.
//
// Each rank publishes what it was called with beside its data, so ranks that disagree find out in the same round. Any
// error that leaves the ranks out of step breaks the channel for all of them.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "comm/backends/shm/segment.h"
#include "common/call.h"

namespace flashcomm::shm {

class Channel {
 public:
  using Timeout = std::function<std::chrono::milliseconds()>;

  // The size of a segment in which each of `size` ranks can write `capacity` bytes a round.
  static size_t segment_bytes(int size, int64_t capacity);

  // The segment starts out zeroed. No rank may start a call before all have been constructed.
  // If the ranks are only some of a group, `names` has their ranks in it, for errors.
  Channel(std::shared_ptr<const Segment> segment, int rank, int size, Timeout timeout, std::vector<int> names = {});
  Channel(const Channel&) = delete;
  Channel& operator=(const Channel&) = delete;
  ~Channel();

  int rank() const { return rank_; }
  int size() const { return size_; }
  int64_t capacity() const { return capacity_; }

  void begin_call(const Signature& signature);
  // The area of the coming round: size() * capacity() bytes, which the caller divides among the ranks.
  std::byte* area() const;
  // Publishes this rank's writes to area() and waits for the peers'. The area stays readable until the next exchange.
  void exchange();
  bool has_sent() const { return round_ != round_before_call_; }

  // Announces a call that failed here before it was sent. Peers that made the call fail; if none did, nothing breaks.
  void skip_call(uint64_t number, const std::string& error);
  // Fails, on all ranks, every call that still lacks a rank's part. The first cause is kept. Safe from any thread.
  void break_with(const std::string& cause);

 private:
  struct Shared;
  struct Mailbox;

  int name(int rank) const { return names_.empty() ? rank : names_[rank]; }
  void wait_for(int peer);
  std::string failure_of(int peer) const;
  void check_peer(int peer, std::chrono::steady_clock::duration waited);
  std::string skipped_error_of(int rank) const;
  bool is_round_complete() const;
  void check_not_broken() const;
  void compare_calls();
  bool has_published(int peer) const;
  [[noreturn]] void fail(const std::string& cause);

  std::shared_ptr<const Segment> segment_;
  int rank_;
  int size_;
  int64_t capacity_;
  Shared* shared_;
  Mailbox* mailboxes_;
  std::byte* areas_;
  Timeout timeout_;
  std::vector<int> names_;

  Signature signature_;
  uint32_t round_ = 0;  // wraps around
  uint32_t round_before_call_ = 0;
};

}  // namespace flashcomm::shm
