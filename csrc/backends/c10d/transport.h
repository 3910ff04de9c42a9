#pragma once

#include <ATen/core/Tensor.h>

#include <chrono>
#include <functional>
#include <type_traits>
#include <vector>

namespace c10d {
class Backend;
}

namespace flashcomm {

// The collectives of a c10d::Backend, without its headers, which are slow to compile. It does not own the back end.
// Tensors are contiguous, and hold size() equal parts where a collective splits them.
class Transport {
 public:
  // Blocks until the collective is done; on an accelerator, makes the current stream wait for it.
  using Wait = std::function<void()>;

  explicit Transport(c10d::Backend& backend) : backend_(&backend) {}

  c10d::Backend& backend() const { return *backend_; }
  int rank() const;
  int size() const;
  std::string name() const;
  std::chrono::milliseconds timeout() const;

  Wait all_reduce(const at::Tensor& in_place) const;
  Wait reduce_scatter(at::Tensor out, at::Tensor in) const;
  // These two move bytes, so they take any dtype.
  Wait all_gather(const at::Tensor& out, const at::Tensor& in) const;
  Wait all_to_all(const at::Tensor& out, const at::Tensor& in) const;

  // A message to or from one peer, for gloo alone. It must stay alive until it is done, or until the back end is gone.
  struct Message {
    std::function<void()> wait;    // has no timeout; throws if the peer is lost
    std::function<void()> cancel;  // ends the wait, from another thread
  };
  bool is_gloo() const { return name() == "gloo"; }
  Message send(const at::Tensor& bytes, int peer, int tag) const;
  Message receive(const at::Tensor& bytes, int peer, int tag) const;

  // Makes the peers' present and future collectives fail rather than wait for this rank. Only gloo can be made to.
  void hang_up() const;

  // Every rank's `mine`, on the host. It travels through `device`.
  template <typename T>
    requires std::is_trivially_copyable_v<T>
  std::vector<T> share(const T& mine, at::Device device) const {
    std::vector<T> all(size());
    share_bytes(&mine, sizeof(T), all.data(), device);
    return all;
  }
  void share_bytes(const void* mine, int64_t bytes, void* all, at::Device device) const;

 private:
  c10d::Backend* backend_;
};

}  // namespace flashcomm
