// Which peers of a gloo context are lost.
//
// When a connection closes, gloo fails the messages that wait to start, but forgets one that is under way. So a
// receive that nothing answers stands open for each peer.
#pragma once

#include <ATen/ops/empty.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <mutex>
#include <vector>

namespace flashcomm {

class GlooWatch {
 public:
  // Nothing is ever sent with `silent_tag`. Throws if a peer is lost already.
  GlooWatch(c10d::Backend& gloo, int silent_tag) : receives_(gloo.getSize()) {
    std::vector nothing{at::empty({1}, at::kChar)};
    for (int peer = 0; peer < gloo.getSize(); ++peer) {
      if (peer != gloo.getRank()) receives_[peer] = gloo.recv(nothing, peer, silent_tag);
    }
  }

  // The peers whose connections have closed. Any thread may call it.
  std::vector<int> lost_peers() const {
    const std::scoped_lock lock(mutex_);
    std::vector<int> lost;
    for (size_t peer = 0; peer < receives_.size(); ++peer) {
      if (receives_[peer] && has_failed(*receives_[peer])) lost.push_back(static_cast<int>(peer));
    }
    return lost;
  }

 private:
  static bool has_failed(c10d::Work& receive) {
    try {
      receive.abort();  // makes the next wait return at once; the receive stays open
      receive.wait();
      return false;
    } catch (const std::exception&) {
      return true;
    }
  }

  std::vector<c10::intrusive_ptr<c10d::Work>> receives_;  // by rank
  mutable std::mutex mutex_;
};

}  // namespace flashcomm
