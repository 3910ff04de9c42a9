#include "comm/transport/c10d_transport.h"

#include <torch/version.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <torch/csrc/distributed/c10d/Utils.hpp>

#include <future>
#include <thread>

#include "comm/transport/fault_board.h"
#include "comm/transport/gloo_watch.h"
#include "comm/transport/store_view.h"
#include "common/fault.h"
#include "common/host.h"

// Before 2.9, C++ cannot get at a group's options or its store.
#define TORCH_HIDES_GROUP_STATE (TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR < 9)

namespace flashcomm {
namespace {

using WeakStore = c10::weak_intrusive_ptr<c10d::Store>;

class C10dTransport : public Transport {
 public:
  explicit C10dTransport(c10d::Backend& backend, WeakStore store = WeakStore(c10::intrusive_ptr<c10d::Store>()))
      : Transport(backend.getRank(), backend.getSize()), backend_(&backend), store_(std::move(store)) {}

  std::function<std::unique_ptr<Transport>()> opener(const std::string& id) const override {
    return [backend = backend_, store = view_of_store(id)] {
      auto transport = std::make_unique<C10dTransport>(*backend);
      if (store) transport->put_up_board(store);
      return transport;
    };
  }

  FaultBoard* board() const final { return board_.get(); }
  uint64_t started() const final { return started_; }

  std::string name() const override { return backend_->getBackendName(); }
  c10d::Backend* c10d_backend() const final { return backend_; }

  std::chrono::milliseconds timeout() const override {
#if TORCH_HIDES_GROUP_STATE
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

 protected:
  // Null if there is no store.
  c10::intrusive_ptr<c10d::Store> view_of_store(const std::string& id) const {
    if (!store_.lock()) return {};
    return c10::make_intrusive<StoreView>(store_, "flashcomm/" + id + "/");
  }

  void put_up_board(const c10::intrusive_ptr<c10d::Store>& store) {
    board_ = std::make_unique<FaultBoard>(store, rank(), size(), [this] { return timeout(); });
  }

  virtual void wait_for(c10d::Work& work) const { work.wait(); }

  Wait waiter(c10::intrusive_ptr<c10d::Work> work) const {
    ++started_;
    return [this, work = std::move(work)] { wait_for(*work); };
  }

 private:
  // gloo, NCCL and HCCL all know int8.
  static at::Tensor as_bytes(const at::Tensor& tensor) {
    return tensor.as_strided({tensor.numel()}, {1}).view(at::kChar);
  }

  c10d::Backend* backend_;
  WeakStore store_;
  std::unique_ptr<FaultBoard> board_;
  mutable uint64_t started_ = 0;
};

// gloo also has messages that fail when their peer dies, and can be made to abort.
class GlooTransport : public C10dTransport, private Transport::Messenger {
 public:
  using C10dTransport::C10dTransport;

  const Transport::Messenger* messenger() const override { return this; }
  std::function<std::unique_ptr<Transport>()> opener(const std::string& id) const override;

  // gloo has no abort, but it closes all its connections when a receive from a peer that is still connected times out.
  void abort() const final {
    std::vector nothing{at::empty({1}, at::kChar)};
    for (int peer = 0; peer < size(); ++peer) {
      try {
        if (peer != rank()) c10d_backend()->recv(nothing, peer, kSilentTag)->wait(std::chrono::milliseconds(1));
      } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the timeout closes the connections
      }
    }
  }

 protected:
  // Far from the tags that programs choose. Nothing is ever sent with the first.
  static constexpr int kSilentTag = 0x7f1a5c00, kFirstMessageTag = kSilentTag + 1;

  // gloo takes a message that is shorter than its buffer. One that is longer aborts the process.
  Wait exchange(const at::Tensor& out, const at::Tensor& in) const override {
    at::Tensor received = out.view({-1}), sent = in.view({-1});
    std::vector<int64_t> room(size(), out.size(1)), lengths(size(), in.size(1));
    room[rank()] = lengths[rank()] = 0;
    return waiter(c10d_backend()->alltoall_base(received, sent, room, lengths));
  }

 private:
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

#if TORCH_HIDES_GROUP_STATE

c10::intrusive_ptr<c10d::Store> store_of(const c10d::ProcessGroup* /*group*/) {
  return {};
}

std::function<std::unique_ptr<Transport>()> GlooTransport::opener(const std::string& /*id*/) const {
  return [backend = c10d_backend()] { return std::make_unique<GlooTransport>(*backend); };
}

#else

c10::intrusive_ptr<c10d::Store> store_of(const c10d::ProcessGroup* group) {
  return group != nullptr ? group->getStore() : nullptr;
}

// A second gloo context among the same ranks. A collective that is given up then stays out of the program's own group.
class DedicatedGloo final : public GlooTransport {
 public:
  DedicatedGloo(c10::intrusive_ptr<c10d::Backend> own, c10::intrusive_ptr<c10d::Backend::Options> options,
                const c10::intrusive_ptr<c10d::Store>& store)
      : GlooTransport(*own),
        own_(std::move(own)),
        watch_(*own_, kSilentTag),
        options_(std::move(options)),
        timeout_(options_->timeout) {
    put_up_board(store);
  }
  // gloo's destructor waits for collectives that were given up, so they must fail first. One that was in the middle
  // of a message fails only at its timeout, so a thread is left to wait for that.
  ~DedicatedGloo() override {
    if (awaited_ == started()) return;
    abort();
    try {
      std::packaged_task destroy([own = std::move(own_)]() mutable { own.reset(); });
      const std::future<void> destroyed = destroy.get_future();
      std::thread(std::move(destroy)).detach();
      destroyed.wait_for(kPollTime);
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): with no thread to be had, this one has waited
    }
  }

  bool is_dedicated() const override { return true; }

  void report_lost_peer() const override {
    // It may have finished the present call and left, so only the later ones are sure to fail.
    const std::vector<int> lost = watch_.lost_peers();
    if (!lost.empty() && !board()->abort_later_calls(describe_loss(lost.front()))) abort();
  }

  Wait all_gather(const at::Tensor& out, const at::Tensor& in) const override {
    prepare(out);
    return GlooTransport::all_gather(out, in);
  }

  Wait all_to_all(const at::Tensor& out, const at::Tensor& in) const override {
    prepare(out);
    return GlooTransport::all_to_all(out, in);
  }

 private:
  static constexpr auto kPollTime = std::chrono::milliseconds(50);

  Wait exchange(const at::Tensor& out, const at::Tensor& in) const override {
    prepare(in);
    return GlooTransport::exchange(out, in);
  }

  static std::string describe_loss(int peer) { return c10::str("gloo lost its connection to rank ", peer); }

  void prepare(const at::Tensor& out) const {
    if (awaited_ == started()) pending_bytes_ = 0;
    pending_bytes_ += static_cast<int64_t>(out.nbytes());
    follow_timeout();
  }

  // How long the pending collectives may still take after some peers have done their part and left. What they sent
  // has arrived by then, so the last rank need only copy. A peer that remains may be paused, or behind a slow link.
  std::chrono::milliseconds time_to_finish(bool peers_remain) const {
    constexpr int64_t kCopiedBytesPerMs = 250'000, kSlowLinkBytesPerMs = 1'250;
    return std::chrono::milliseconds(peers_remain ? 10'000 + pending_bytes_ / kSlowLinkBytesPerMs
                                                  : 400 + pending_bytes_ / kCopiedBytesPerMs);
  }

  // The options are shared with the program's group, whose timeout may be changed at any time.
  void follow_timeout() const {
    if (options_->timeout != timeout_) own_->setTimeout(timeout_ = options_->timeout);
  }

  void wait_for(c10d::Work& work) const override {
    // Polls are counted and the clock is not read, so time for which this process was stopped does not count.
    int64_t polls_with_peers = 0, polls_alone = 0;
    for (int first_lost = -1; !completes_soon(work);) {
      board()->check();
      check_interrupt();
      const std::vector<int> lost = watch_.lost_peers();
      if (lost.empty()) continue;
      if (first_lost < 0) first_lost = lost.front();
      const bool peers_remain = std::ssize(lost) < size() - 1;
      if (++(peers_remain ? polls_with_peers : polls_alone) * kPollTime > time_to_finish(peers_remain)) {
        throw std::runtime_error("flashcomm: " + describe_loss(first_lost));
      }
    }
    try {
      work.wait();
    } catch (const std::exception& error) {
      name_first_cause();
      // gloo may notice first, and names only an address.
      if (size() == 2 && std::string_view(error.what()).find("by peer") != std::string_view::npos) {
        throw std::runtime_error(c10::str("flashcomm: ", describe_loss(1 - rank()), ": ", error.what()));
      }
      throw;
    }
    ++awaited_;
  }

  static bool completes_soon(c10d::Work& work) {
    try {
      return work.wait(kPollTime);
    } catch (const std::exception&) {  // the time is up, or the work has failed
      return work.isCompleted();
    }
  }

  void name_first_cause() const {
    try {
      board()->check();
    } catch (const GroupFault& fault) {
      throw broken_group(fault.cause() + "; then gloo lost a connection");
    }
    // A timeout closes all connections, so only the loss of some points to a peer.
    const std::vector<int> lost = watch_.lost_peers();
    if (!lost.empty() && std::ssize(lost) < size() - 1)
      throw std::runtime_error("flashcomm: " + describe_loss(lost.front()));
  }

  c10::intrusive_ptr<c10d::Backend> own_;
  GlooWatch watch_;
  c10::intrusive_ptr<c10d::Backend::Options> options_;
  mutable std::chrono::milliseconds timeout_;
  mutable uint64_t awaited_ = 0;
  mutable int64_t pending_bytes_ = 0;  // of the results, since all collectives were last complete
};

std::function<std::unique_ptr<Transport>()> GlooTransport::opener(const std::string& id) const {
  const auto store = view_of_store(id);
  // A gloo device that connects lazily serves one context: a second would wait for its connections until the timeout.
  if (!store || size() == 1 || c10d::getCvarBool({"TORCH_GLOO_LAZY_INIT"}, false)) {
    return [backend = c10d_backend()] { return std::make_unique<GlooTransport>(*backend); };
  }
  return [store, backend = c10::intrusive_ptr<c10d::Backend>::reclaim_copy(c10d_backend())] {
    const auto options = backend->getBackendOptions();
    const auto own = backend->merge(store, options, backend->getRank(), backend->getSize());
    return std::make_unique<DedicatedGloo>(own, options, store);
  };
}

#endif

}  // namespace

std::unique_ptr<Transport> make_c10d_transport(c10d::Backend& backend, const c10d::ProcessGroup* group) {
  const WeakStore store(store_of(group));
  if (backend.getBackendName() == "gloo") return std::make_unique<GlooTransport>(backend, store);
  return std::make_unique<C10dTransport>(backend, store);
}

}  // namespace flashcomm
