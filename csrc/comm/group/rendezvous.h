// The exchanges of a group's set-up.
//
// A collective of gloo's cannot be interrupted and does not say which rank is missing, and when one rank dies it may
// leave a second waiting for a third. So where the transport has point-to-point messages, each rank writes to every
// other, while threads do the waiting. From the start each also watches every other, by a receive of its final status:
// that fails the moment the peer dies, and brings the cause if the peer aborts. Other transports, and larger groups,
// use the transport's all-gather.
#pragma once

#include <atomic>
#include <future>
#include <list>
#include <string>
#include <vector>

#include "comm/transport/transport.h"

namespace flashcomm {

// A string that can be sent to the other ranks.
struct FixedString {
  char chars[256] = {};

  FixedString() = default;
  explicit FixedString(const std::string& text) { text.copy(chars, sizeof chars - 1); }
  std::string str() const { return chars; }
};

class Rendezvous {
 public:
  static constexpr int kMaxWatchedRanks = 64;

  Rendezvous(const Transport& transport, at::Device device);
  Rendezvous(const Rendezvous&) = delete;
  Rendezvous& operator=(const Rendezvous&) = delete;
  ~Rendezvous() { stop_waiting(); }

  const Transport& transport() const { return transport_; }

  // Every rank's `mine`. Throws a GroupFault if a peer is lost, aborts, or outlasts the group's timeout.
  template <typename T>
    requires std::is_trivially_copyable_v<T>
  std::vector<T> all_gather_value(const T& mine) {
    std::vector<T> all(transport_.size());
    all_gather_bytes(&mine, sizeof(T), all.data());
    return all;
  }

  // Rank 0's `items`. All ranks pass as many.
  template <typename T>
    requires std::is_trivially_copyable_v<T>
  std::vector<T> broadcast(const std::vector<T>& items) {
    std::vector<T> all(transport_.size() * items.size());
    if (!items.empty()) all_gather_bytes(items.data(), items.size() * sizeof(T), all.data());
    all.resize(items.size());
    return all;
  }

  // A transport for one back end; see Transport::opener. The peers are watched while it connects.
  std::unique_ptr<Transport> open_transport();

  // The last exchange. It leaves no message on its way, so another rendezvous may follow.
  void finish();
  bool finished() const { return finished_; }
  // Ends the peers' waits with `cause`. Messages stay on their way, so keep this object as long as the transport.
  void abort(const std::string& cause);

 private:
  enum Tag { kStep, kStatus, kNeverSent };

  // Messages that a thread awaits in order, until one fails.
  struct Batch {
    std::vector<std::pair<int, Transport::Message>> messages;  // each with its peer
    std::atomic<int> peer = -1;                                // the one being awaited, or that was lost
    std::shared_future<bool> arrived;
  };

  void all_gather_bytes(const void* mine, int64_t bytes, void* all);
  std::vector<int> peers() const;
  void watch(int peer);
  Batch& send_status(const std::string& cause);
  static void start(Batch& batch);
  void await(const Batch& batch) const;
  void await_unwatched(const Batch& batch) const;
  bool is_lost(int peer) const;
  void check_peers() const;
  void check_wait(std::chrono::steady_clock::time_point start, int peer) const;
  void stop_waiting();

  const Transport& transport_;
  at::Device device_;
  const Transport::Messenger* messenger_;  // null if the transport's all-gather is used
  bool sent_status_ = false;
  bool finished_ = false;
  at::Tensor statuses_;  // a FixedString for each rank
  std::list<Batch> watches_;
  std::list<Batch> steps_;
};

}  // namespace flashcomm
