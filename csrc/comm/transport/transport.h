#pragma once

#include <ATen/core/Tensor.h>

#include <chrono>
#include <functional>
#include <memory>
#include <string>
#include <type_traits>
#include <vector>

namespace c10d {
class Backend;
}

namespace flashcomm {

class FaultBoard;

// The ranks of each host, in order.
using Hosts = std::vector<std::vector<int>>;

// What carries bytes between the ranks of a group: for its set-up, and for the back ends that have no link of their
// own. Tensors are contiguous, and hold size() equal parts where a collective splits them.
class Transport {
 public:
  // Blocks until the collective is done; on an accelerator, makes the current stream wait for it.
  using Wait = std::function<void()>;

  // A message to or from one peer. It must stay alive until it is done, or until the transport is gone.
  struct Message {
    std::function<void()> wait;    // has no timeout; throws if the peer is lost
    std::function<void()> cancel;  // ends the wait, from another thread
  };

  // Point-to-point messages of host memory.
  class Messenger {
   public:
    virtual ~Messenger() = default;
    virtual Message send(const at::Tensor& bytes, int peer, int tag) const = 0;
    virtual Message receive(const at::Tensor& bytes, int peer, int tag) const = 0;
    // A collective. Both are matrices of bytes with a row for each other rank, in order. Each rank's rows of `in` may
    // have any length up to that of `out`'s.
    virtual Wait exchange(const at::Tensor& out, const at::Tensor& in) const = 0;
  };

  Transport(int rank, int size) : rank_(rank), size_(size) {}
  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;
  virtual ~Transport() = default;

  int rank() const { return rank_; }
  int size() const { return size_; }
  virtual std::string name() const = 0;
  virtual std::chrono::milliseconds timeout() const = 0;

  // Only an accelerator's transport is asked to sum.
  virtual Wait all_reduce(const at::Tensor& in_place) const;
  virtual Wait reduce_scatter(at::Tensor out, at::Tensor in) const;
  // These two move bytes, so they take any dtype.
  virtual Wait all_gather(const at::Tensor& out, const at::Tensor& in) const = 0;
  virtual Wait all_to_all(const at::Tensor& out, const at::Tensor& in) const = 0;

  // Ranks that share memory may sum among themselves first, and then count as one sender of partial results.
  virtual int senders() const { return size(); }
  virtual at::Tensor sum_on_host(const at::Tensor& matrix) const { return matrix; }
  // all_gather of such sums. Its `out`, like that of all_to_all, holds a part from each sender.
  virtual Wait gather_partials(const at::Tensor& out, const at::Tensor& in) const { return all_gather(out, in); }

  // Null for a transport that has only collectives.
  virtual const Messenger* messenger() const { return nullptr; }
  // The c10d back end underneath, if there is one. A vendor's fused ops need its communicator.
  virtual c10d::Backend* c10d_backend() const { return nullptr; }
  // Makes the peers' present and future collectives fail rather than wait for this rank, if the transport can.
  virtual void abort() const {}

  // A function that makes a transport for one back end, with a fault board and, if it can, connections of its own.
  // All ranks call it, with one new `id`. It may wait for the peers, and may outlive this transport.
  virtual std::function<std::unique_ptr<Transport>()> opener(const std::string& id) const;
  // Null unless the transport was made in that way, from a group that has a store.
  virtual FaultBoard* board() const { return nullptr; }
  // Whether it has connections of its own. Its waits then watch the board and Ctrl-C, and may be given up.
  virtual bool is_dedicated() const { return false; }
  // If a peer's connection has closed, fails the peers that wait for this rank's next call. Any thread may call it.
  virtual void report_lost_peer() const {}
  // How many collectives have been started.
  virtual uint64_t started() const = 0;

  // Every rank's `mine`, on the host. It travels through `device`.
  template <typename T>
    requires std::is_trivially_copyable_v<T>
  std::vector<T> all_gather_value(const T& mine, at::Device device) const {
    std::vector<T> all(size());
    all_gather_bytes(&mine, sizeof(T), all.data(), device);
    return all;
  }
  void all_gather_bytes(const void* mine, int64_t bytes, void* all, at::Device device) const;

 private:
  int rank_;
  int size_;
};

}  // namespace flashcomm
