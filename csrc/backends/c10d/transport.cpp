#include "backends/c10d/transport.h"

#include <torch/csrc/distributed/c10d/Backend.hpp>

namespace flashcomm {
namespace {

Transport::Wait waiter(c10::intrusive_ptr<c10d::Work> work) {
  return [work = std::move(work)] { work->wait(); };
}

// Far from the tags that programs choose.
constexpr int kFirstTag = 0x7f1a5c00;

Transport::Message message_of(const c10::intrusive_ptr<c10d::Work>& work) {
  // When a wait of gloo's times out, it closes all the group's connections.
  return {[work] { work->wait(std::chrono::years(10)); }, [work] { work->abort(); }};
}

// gloo, NCCL and HCCL all know int8.
at::Tensor as_bytes(const at::Tensor& tensor) {
  return tensor.as_strided({tensor.numel()}, {1}).view(at::kChar);
}

}  // namespace

int Transport::rank() const {
  return backend_->getRank();
}

int Transport::size() const {
  return backend_->getSize();
}

std::string Transport::name() const {
  return backend_->getBackendName();
}

std::chrono::milliseconds Transport::timeout() const {
  try {
    return backend_->getBackendOptions()->timeout;
  } catch (const c10::Error&) {  // MPI, for one, has no options
    return kBackendDefaultTimeout;
  }
}

Transport::Wait Transport::all_reduce(const at::Tensor& in_place) const {
  std::vector tensors{in_place};
  return waiter(backend_->allreduce(tensors));
}

Transport::Wait Transport::reduce_scatter(at::Tensor out, at::Tensor in) const {
  return waiter(backend_->_reduce_scatter_base(out, in));
}

Transport::Wait Transport::all_gather(const at::Tensor& out, const at::Tensor& in) const {
  at::Tensor out_bytes = as_bytes(out), in_bytes = as_bytes(in);
  return waiter(backend_->_allgather_base(out_bytes, in_bytes));
}

Transport::Wait Transport::all_to_all(const at::Tensor& out, const at::Tensor& in) const {
  at::Tensor out_bytes = as_bytes(out), in_bytes = as_bytes(in);
  std::vector<int64_t> equal_parts;
  return waiter(backend_->alltoall_base(out_bytes, in_bytes, equal_parts, equal_parts));
}

Transport::Message Transport::send(const at::Tensor& bytes, int peer, int tag) const {
  std::vector tensors{bytes};
  return message_of(backend_->send(tensors, peer, kFirstTag + 1 + tag));
}

Transport::Message Transport::receive(const at::Tensor& bytes, int peer, int tag) const {
  std::vector tensors{bytes};
  return message_of(backend_->recv(tensors, peer, kFirstTag + 1 + tag));
}

void Transport::hang_up() const {
  if (!is_gloo()) return;
  // gloo has no abort, but it closes all its connections when a receive from a peer that is still connected times out.
  std::vector nothing{at::empty({1}, at::kChar)};
  for (int peer = 0; peer < size(); ++peer) {
    try {
      if (peer != rank()) backend_->recv(nothing, peer, kFirstTag)->wait(std::chrono::milliseconds(1));
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the timeout is the point
    }
  }
}

void Transport::share_bytes(const void* mine, int64_t bytes, void* all, at::Device device) const {
  const at::Tensor in = at::from_blob(const_cast<void*>(mine), {bytes}, at::kChar).to(device, at::kChar, false, true);
  const at::Tensor out = in.new_empty({size() * bytes});
  all_gather(out, in)();
  at::from_blob(all, out.sizes(), at::kChar).copy_(out);
}

}  // namespace flashcomm
