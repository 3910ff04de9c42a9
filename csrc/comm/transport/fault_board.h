// How ranks learn of each other's failures where the transport has only collectives: through the group's store.
//
// A rank that fails posts which calls it stays out of, and why. Its peers read the board while a wait is long, and it
// reads the board itself before it calls again. So a call that goes well need not touch the store.
#pragma once

#include <torch/csrc/distributed/c10d/Store.hpp>

#include <atomic>
#include <chrono>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "common/call.h"

namespace flashcomm {

class FaultBoard {
 public:
  using Timeout = std::function<std::chrono::milliseconds()>;

  // All ranks pass a view of one store, which no other board has used.
  FaultBoard(c10::intrusive_ptr<c10d::Store> store, int rank, int size, Timeout timeout)
      : store_(std::move(store)), rank_(rank), size_(size), timeout_(std::move(timeout)) {}

  // After a skip, waits until the peers have skipped as well: the call would otherwise pair with an earlier one.
  void begin(const Signature& call);
  // Throws a GroupFault if a peer stays out of the call that has begun.
  void check();

  // Every rank's `mine`, for the call that has begun. All have the same size. No device is waited for.
  std::vector<std::vector<uint8_t>> all_gather(std::vector<uint8_t> mine);

  void skip(uint64_t number, const std::string& error);
  // This rank stays out of all calls from `number` on. Returns whether the store took the notice.
  bool abort(uint64_t number, const std::string& cause);
  // The same, for the calls that this rank has not joined. Any thread may call it.
  bool abort_later_calls(const std::string& cause) { return abort(joined_ + 1, cause); }
  // Waits until all ranks have aborted, and throws unless they had all begun the same calls.
  void await_aborts();

 private:
  struct Notice {
    static constexpr uint64_t kForEver = UINT64_MAX;

    uint64_t first = 0, last = 0;  // the calls that the rank stays out of
    uint64_t begun = 0;            // the last call that it began
    char text[488] = {};
  };

  bool post(uint64_t first, uint64_t last, const std::string& text);
  Notice read(int rank);
  void await(int peer, const std::string& what, const std::function<bool()>& is_done);

  const c10::intrusive_ptr<c10d::Store> store_;
  const int rank_;
  const int size_;
  const Timeout timeout_;
  std::atomic<bool> store_is_lost_ = false;
  std::atomic<uint64_t> begun_ = 0;
  std::atomic<uint64_t> joined_ = 0;  // the last call that was begun and not then skipped
  Signature call_;
  uint8_t round_ = 0;                              // of `all_gather`; it wraps around
  uint64_t first_skipped_ = 0, last_skipped_ = 0;  // this rank's latest run of skips
  std::mutex posting_;
  std::optional<uint64_t> aborted_from_;
};

}  // namespace flashcomm
