#pragma once

#include <c10/util/SmallVector.h>

#include <memory>
#include <vector>

#include "comm/backends/shm/shm_backend.h"
#include "comm/backends/ucx/mesh.h"
#include "comm/transport/transport.h"

namespace flashcomm {

// Carries bytes between hosts over UCX, and within one through shared memory, so that each crosses a link once a host.
//
// In a call's first step the first ranks of all hosts write to each other, whatever the op. So ranks that disagree
// cannot all wait for messages that nobody sends.
class UcxTransport final : public Transport {
 public:
  // `channel` joins the ranks of this host, if it has several. Without a mesh the transport can only tell routes.
  UcxTransport(const Transport& set_up_over, Hosts hosts, std::unique_ptr<ucx::Mesh> mesh,
               std::unique_ptr<shm::Channel> channel);

  std::string name() const override { return "ucx"; }
  std::chrono::milliseconds timeout() const override { return set_up_over_.timeout(); }

  Wait all_gather(const at::Tensor& out, const at::Tensor& in) const override;
  int senders() const override { return static_cast<int>(hosts_.size()); }
  at::Tensor sum_on_host(const at::Tensor& matrix) const override;
  Wait gather_partials(const at::Tensor& out, const at::Tensor& in) const override;
  Wait all_to_all(const at::Tensor& out, const at::Tensor& in) const override;
  uint64_t started() const override { return started_; }

  // As in Backend.
  void begin(const Signature& signature);
  bool has_sent() const { return started_ != started_before_call_; }
  void skip(uint64_t number, const std::string& error);
  void break_with(uint64_t first, const std::string& cause) const;
  void leave();

 private:
  using Transfers = c10::SmallVector<ucx::Mesh::Transfer, 4>;

  // The rank of `host` that deals with another host's rank at `position`.
  int partner(int host, size_t position) const { return hosts_[host][position % hosts_[host].size()]; }
  // Starts a step. `holders` then says which rank of this host has each part of `out`, for the others to get it from.
  Wait exchange(const Transfers& sends, const Transfers& receives, const at::Tensor& out, const at::Tensor& in,
                std::vector<int> holders = {}) const;
  void share_on_host(const at::Tensor& out, const std::vector<int>& holders) const;
  // A fault that one of the two paths finds must reach the ranks that wait on the other.
  template <typename Step>
  auto spreading_faults(const Step& step) const;

  const Transport& set_up_over_;
  const Hosts hosts_;
  int host_ = 0;
  size_t position_ = 0;  // of this rank on its host
  std::unique_ptr<ucx::Mesh> mesh_;
  shm::Channel* channel_;  // owned by `neighbours_`
  std::unique_ptr<Backend> neighbours_;
  mutable uint64_t started_ = 0;
  uint64_t started_before_call_ = 0;
};

}  // namespace flashcomm
