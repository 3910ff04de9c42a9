#include "transport/c10d_transport.h"

#include <torch/version.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>

namespace flashcomm {
namespace {

class C10dTransport : public Transport {
 public:
  explicit C10dTransport(c10d::Backend& backend)
      : Transport(backend.getRank(), backend.getSize()), backend_(&backend) {}

  std::string name() const override { return backend_->getBackendName(); }
  c10d::Backend* c10d_backend() const final { return backend_; }

  std::chrono::milliseconds timeout() const override {
#if TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR < 9
    return kBackendDefaultTimeout;  // C++ cannot read a group's own
#else
    try {
      return backend_->getBackendOptions()->timeout;
    } catch (const c10::Error&) {  // MPI, for one, has no options
      return kBackendDefaultTimeout;
    }
#endif
  }

  Wait all_reduce(const at::Tensor& in_place) const override {
    std::vector tensors{in_place};
    return waiter(backend_->allreduce(tensors));
  }

  Wait reduce_scatter(at::Tensor out, at::Tensor in) const override {
    return waiter(backend_->_reduce_scatter_base(out, in));
  }

  Wait all_gather(const at::Tensor& out, const at::Tensor& in) const override {
    at::Tensor out_bytes = as_bytes(out), in_bytes = as_bytes(in);
    return waiter(backend_->_allgather_base(out_bytes, in_bytes));
  }

  Wait all_to_all(const at::Tensor& out, const at::Tensor& in) const override {
    at::Tensor out_bytes = as_bytes(out), in_bytes = as_bytes(in);
    std::vector<int64_t> equal_parts;
    return waiter(backend_->alltoall_base(out_bytes, in_bytes, equal_parts, equal_parts));
  }

 private:
  static Wait waiter(c10::intrusive_ptr<c10d::Work> work) {
    return [work = std::move(work)] { work->wait(); };
  }

  // gloo, NCCL and HCCL all know int8.
  static at::Tensor as_bytes(const at::Tensor& tensor) {
    return tensor.as_strided({tensor.numel()}, {1}).view(at::kChar);
  }

  c10d::Backend* backend_;
};

// gloo also has messages that fail when their peer dies, and can be made to abort.
class GlooTransport final : public C10dTransport, private Transport::Messenger {
 public:
  using C10dTransport::C10dTransport;

  const Transport::Messenger* messenger() const override { return this; }

  // gloo has no abort, but it closes all its connections when a receive from a peer that is still connected times out.
  void abort() const override {
    std::vector nothing{at::empty({1}, at::kChar)};
    for (int peer = 0; peer < size(); ++peer) {
      try {
        if (peer != rank()) c10d_backend()->recv(nothing, peer, kAbortTag)->wait(std::chrono::milliseconds(1));
      } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the timeout closes the connections
      }
    }
  }

 private:
  // Far from the tags that programs choose.
  static constexpr int kAbortTag = 0x7f1a5c00, kFirstMessageTag = kAbortTag + 1;

  Message send(const at::Tensor& bytes, int peer, int tag) const override {
    std::vector tensors{bytes};
    return message_of(c10d_backend()->send(tensors, peer, kFirstMessageTag + tag));
  }

  Message receive(const at::Tensor& bytes, int peer, int tag) const override {
    std::vector tensors{bytes};
    return message_of(c10d_backend()->recv(tensors, peer, kFirstMessageTag + tag));
  }

  static Message message_of(const c10::intrusive_ptr<c10d::Work>& work) {
    // When a wait of gloo's times out, it closes all the group's connections.
    return {[work] { work->wait(std::chrono::years(10)); }, [work] { work->abort(); }};
  }
};

}  // namespace

std::unique_ptr<Transport> make_c10d_transport(c10d::Backend& backend) {
  if (backend.getBackendName() == "gloo") return std::make_unique<GlooTransport>(backend);
  return std::make_unique<C10dTransport>(backend);
}

}  // namespace flashcomm
