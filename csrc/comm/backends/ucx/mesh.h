// One rank's UCX connections to all the others.
//
// A call is one or more steps, which all ranks number alike. In a step a rank sends some buffers and receives others.
// Every message carries its step and the signature of its sender's call, so ranks that disagree find out from the data
// itself. Any error that leaves the ranks out of step breaks the mesh for all of them.
//
// Messages go at once, and one that comes early is kept. While large steps are in flight and the caller computes, a
// thread keeps them moving.
#pragma once

#include <array>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <span>
#include <thread>
#include <vector>

#include "comm/backends/ucx/library.h"
#include "common/call.h"

namespace flashcomm::ucx {

using Address = std::array<std::byte, 4096>;

class Mesh {
 public:
  using Timeout = std::function<std::chrono::milliseconds()>;

  // Bytes that go to a peer, or the place for those that come from one.
  struct Transfer {
    int peer = 0;
    std::byte* data = nullptr;
    int64_t bytes = 0;
  };

  // These two throw Unavailable.
  Mesh(int rank, int size, Timeout timeout);
  // Takes every rank's `address()`, and returns once each has been heard from.
  void connect(const std::vector<Address>& addresses);
  Mesh(const Mesh&) = delete;
  Mesh& operator=(const Mesh&) = delete;
  ~Mesh();

  Address address() const;

  void begin_call(const Signature& signature);
  // Starts a step, with at most one receive from each peer. `buffers` is held for as long as UCX may touch them.
  uint64_t post(std::span<const Transfer> sends, std::span<const Transfer> receives, std::shared_ptr<void> buffers);
  void wait(uint64_t step);

  // Announces a call that failed here before it began. Peers that made the call fail; if none did, nothing breaks.
  void skip_call(uint64_t number, const std::string& error);
  // Makes every call from `first` on fail, on all ranks. The first cause is kept. Safe from any thread.
  void break_with(uint64_t first, const std::string& cause);
  // The earliest call of which this rank may still owe its peers a step.
  uint64_t oldest_call();

 private:
  using Clock = std::chrono::steady_clock;
  using Lock = std::unique_lock<std::mutex>;

  enum class Kind : uint32_t { kData, kHello, kSkip, kBreak };

  struct Header {
    Kind kind = Kind::kData;
    int32_t sender = 0;
    uint64_t step = 0;
    int64_t offset = 0;  // of this piece in the sender's buffer
    Signature call = {};
  };

  // Messages that UCX has been given. It reads their headers until they have left.
  struct Outbox {
    struct Message {
      Header header;
      Outbox* outbox;
      int peer;
      Status status = Status::kOk;
    };

    const Api* api = nullptr;
    std::deque<Message> messages = {};
    int unsent = 0;
    const Message* failed = nullptr;  // one that could not be sent

    void clear() { messages.clear(), failed = nullptr; }
  };

  struct Step {
    Signature call;
    Outbox outbox;
    std::vector<Transfer> receives;
    std::vector<int64_t> missing;  // for each receive, its bytes that have not come; 1 for an empty one
    std::shared_ptr<void> buffers;
    bool is_large = false;

    bool is_done() const;
  };

  struct Peer {
    Endpoint* endpoint = nullptr;
    bool greeted = false;
    uint64_t first_skipped = 0, last_skipped = 0;  // its latest run of skipped calls
    std::string skipped_error;
    std::optional<Clock::time_point> lost;

    void note_skip(uint64_t number, std::string error) {
      if (last_skipped == 0 || number != last_skipped + 1) first_skipped = number;
      last_skipped = number;
      skipped_error = std::move(error);
    }
    bool has_skipped(const Signature& call) const {
      return last_skipped > 0 && first_skipped <= call.number && call.number <= last_skipped;
    }
  };

  struct EarlyMessage {
    Header header;
    std::vector<std::byte> data;
  };

  // All of these need the mutex.
  void send(int peer, Outbox& outbox, const Header& header, const void* data, int64_t bytes);
  void tell_all(const Header& header, const std::string& text = {});
  void receive(const Header& header, std::span<const std::byte> data);
  void deliver(Step& step, const Header& header, std::span<const std::byte> data);
  void progress();
  void sleep(Lock& lock);
  std::string failure_of(const Step& step, Clock::time_point waiting_since) const;
  uint64_t oldest_call_locked() const;
  void break_locked(const std::string& cause) { break_locked(oldest_call_locked(), cause); }
  void break_locked(uint64_t first, const std::string& cause);
  void check_not_broken(const Signature& call) const;
  bool needs_background() const;

  void keep_moving();

  const int rank_;
  const Timeout timeout_;

  std::mutex mutex_;
  std::condition_variable has_work_;
  std::vector<Peer> peers_;
  Signature signature_;
  uint64_t steps_posted_ = 0;
  std::map<uint64_t, Step> steps_;
  std::map<uint64_t, Step> ended_;  // their memory serves later steps
  std::multimap<uint64_t, EarlyMessage> early_;
  Outbox notices_;
  std::deque<std::string> notice_texts_;
  Clock::time_point last_arrival_;
  std::string cause_;                  // why the mesh is broken, if it is
  uint64_t broken_from_ = UINT64_MAX;  // the first call that fails for it
  bool is_own_fault_ = false;
  bool is_waiting_ = false;
  bool is_closing_ = false;

  Opened ucx_;  // after all that its callbacks touch, so that it closes first
  int events_ = -1;
  std::thread background_;
};

}  // namespace flashcomm::ucx
