#include "comm/transport/headed_transport.h"

#include <ATen/ops/empty.h>

#include <cstring>

#include "common/fault.h"

namespace flashcomm {
namespace {

constexpr int64_t kHeadBytes = sizeof(Signature);
// Beside a larger part, a round trip for the heads alone costs little.
constexpr int64_t kMaxPartBytes = int64_t{256} << 10;

std::byte* byte_at(const at::Tensor& tensor, int64_t offset) {
  return static_cast<std::byte*>(const_cast<void*>(tensor.const_data_ptr())) + offset;
}

}  // namespace

void HeadedTransport::begin(const Signature& call) {
  unsent_ = call;
  if (call.tokens * call.cols != 0) return;
  unsent_.reset();  // nothing need travel, but the calls are still compared
  compare_heads();
  send_heads(call, {}, {}, 0);
  compare_heads();
}

Transport::Wait HeadedTransport::all_gather(const at::Tensor& out, const at::Tensor& in) const {
  const Wait wait = send_with_heads(out, in, 0);
  return wait ? wait : link_.all_gather(out, in);
}

Transport::Wait HeadedTransport::all_to_all(const at::Tensor& out, const at::Tensor& in) const {
  const Wait wait = send_with_heads(out, in, static_cast<int64_t>(in.nbytes()) / size());
  return wait ? wait : link_.all_to_all(out, in);
}

Transport::Wait HeadedTransport::send_with_heads(const at::Tensor& out, const at::Tensor& in, int64_t step) const {
  compare_heads();
  const std::optional<Signature> call = std::exchange(unsent_, std::nullopt);
  if (!call) return {};
  if (static_cast<int64_t>(out.nbytes()) / size() <= kMaxPartBytes) {
    send_heads(*call, out, in, step);
    return [this, number = call->number] {
      if (travelling_ && travelling_->call.number == number) compare_heads();
    };
  }
  send_heads(*call, {}, {}, 0);
  compare_heads();
  return {};
}

void HeadedTransport::send_heads(const Signature& call, const at::Tensor& out, const at::Tensor& in,
                                 int64_t step) const {
  const int64_t bytes = out.defined() ? static_cast<int64_t>(out.nbytes()) / size() : 0;
  if (!received_.defined()) received_ = at::empty({size() - 1, kHeadBytes + kMaxPartBytes}, at::kChar);
  const at::Tensor sent = at::empty({size() - 1, kHeadBytes + bytes}, at::kChar);
  for (int peer = 0; peer < size(); ++peer) {
    if (peer == rank()) continue;
    std::byte* row = byte_at(sent, row_of(peer) * sent.size(1));
    std::memcpy(row, &call, kHeadBytes);
    if (bytes > 0) std::memcpy(row + kHeadBytes, byte_at(in, peer * step), bytes);
  }
  if (bytes > 0) std::memcpy(byte_at(out, rank() * bytes), byte_at(in, rank() * step), bytes);
  travelling_ = Heads{call, out, link_.messenger()->exchange(received_, sent)};
}

void HeadedTransport::compare_heads() const {
  const std::optional<Heads> heads = std::exchange(travelling_, std::nullopt);
  if (!heads) return;
  heads->wait();
  const auto row_from = [&](int peer) { return byte_at(received_, row_of(peer) * received_.size(1)); };
  const auto call_of = [&](int peer) {
    Signature call = heads->call;
    if (peer != rank()) std::memcpy(&call, row_from(peer), kHeadBytes);
    return call;
  };
  for (int peer = 1; peer < size(); ++peer) {
    if (call_of(peer) != call_of(0)) throw GroupFault(describe_mismatch(0, call_of(0), peer, call_of(peer)));
  }
  const int64_t bytes = heads->out.defined() ? static_cast<int64_t>(heads->out.nbytes()) / size() : 0;
  for (int peer = 0; peer < size() && bytes > 0; ++peer) {
    if (peer != rank()) std::memcpy(byte_at(heads->out, peer * bytes), row_from(peer) + kHeadBytes, bytes);
  }
}

}  // namespace flashcomm
