// Has the ranks compare each call over gloo, at no cost in round trips for a small one.
//
// gloo pairs collectives by their order alone, and a message that overflows its buffer aborts the process. So every
// call starts with the same collective, whatever its op: each rank sends each peer a head, which is the call's
// signature, into a buffer of one fixed size. If the call's first chunk fits, it follows the head in that message.
// Nothing else is sent until the heads have been compared.
#pragma once

#include <optional>

#include "comm/transport/transport.h"
#include "common/call.h"

namespace flashcomm {

class HeadedTransport final : public Transport {
 public:
  // `link` has a messenger, and several ranks.
  explicit HeadedTransport(const Transport& link) : Transport(link.rank(), link.size()), link_(link) {}

  // The next collective is this call's first. If the ranks' calls differ, it or its wait throws a GroupFault on all.
  void begin(const Signature& call);

  std::string name() const override { return link_.name(); }
  std::chrono::milliseconds timeout() const override { return link_.timeout(); }
  uint64_t started() const override { return link_.started(); }
  Wait all_gather(const at::Tensor& out, const at::Tensor& in) const override;
  Wait all_to_all(const at::Tensor& out, const at::Tensor& in) const override;

 private:
  // Heads that are on their way. `out`, if it is defined, gets the parts that follow them.
  struct Heads {
    Signature call;
    at::Tensor out;
    Wait wait;
  };

  // Sends part r of `out`'s size, which starts `r * step` bytes into `in`, behind the head to rank r. Returns nothing
  // if the collective is not a call's first, or is too large; it may then be started by itself.
  Wait send_with_heads(const at::Tensor& out, const at::Tensor& in, int64_t step) const;
  void send_heads(const Signature& call, const at::Tensor& out, const at::Tensor& in, int64_t step) const;
  void compare_heads() const;
  int row_of(int peer) const { return peer < rank() ? peer : peer - 1; }

  const Transport& link_;
  mutable std::optional<Signature> unsent_;
  mutable std::optional<Heads> travelling_;
  mutable at::Tensor received_;
};

}  // namespace flashcomm
