#include "comm/group/rendezvous.h"

#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros.h>

#include <cstring>
#include <random>
#include <thread>

#include "common/fault.h"
#include "common/host.h"

namespace flashcomm {
namespace {

using namespace std::chrono_literals;

at::Tensor copy_of(const void* data, int64_t bytes) {
  return at::from_blob(const_cast<void*>(data), {bytes}, at::kChar).clone();
}

bool is_ready(const std::shared_future<bool>& future, std::chrono::milliseconds timeout = 0ms) {
  return future.wait_for(timeout) == std::future_status::ready;
}

GroupFault lost(const std::vector<int>& ranks) {
  return GroupFault("rank " + c10::Join(" and rank ", ranks) + " died or left during the group's set-up");
}

// gloo refuses at once a message for a peer that is already lost. This defers that error to the wait.
template <typename Post>
Transport::Message try_to(const Post& post) {
  try {
    return post();
  } catch (const std::exception&) {
    return {[error = std::current_exception()] { std::rethrow_exception(error); }, [] {}};
  }
}

template <typename Start>
auto with_thread(const Start& start) {
  try {
    return start();
  } catch (const std::system_error& error) {
    throw std::runtime_error(std::string("cannot start a thread (") + error.what() + "); see ulimit -u and ulimit -v");
  }
}

}  // namespace

Rendezvous::Rendezvous(const Transport& transport, at::Device device)
    : transport_(transport),
      device_(device),
      messenger_(transport.size() <= kMaxWatchedRanks ? transport.messenger() : nullptr),
      statuses_(at::zeros({transport.size(), sizeof(FixedString)}, at::kChar)) {}

void Rendezvous::all_gather_bytes(const void* mine, int64_t bytes, void* all) {
  if (messenger_ == nullptr) return transport_.all_gather_bytes(mine, bytes, all, device_);
  const at::Tensor rows = copy_of(mine, bytes).repeat({transport_.size(), 1}), own = rows[transport_.rank()];
  const bool is_first = steps_.empty();
  Batch& step = steps_.emplace_back();
  for (const int peer : peers()) {
    if (is_first) watch(peer);
    step.messages.emplace_back(peer, try_to([&] { return messenger_->receive(rows[peer], peer, kStep); }));
    step.messages.emplace_back(peer, try_to([&] { return messenger_->send(own, peer, kStep); }));
  }
  start(step);
  await(step);
  std::memcpy(all, rows.const_data_ptr(), rows.nbytes());
}

std::unique_ptr<Transport> Rendezvous::open_transport() {
  std::random_device random;
  auto open = transport_.opener(std::to_string(all_gather_value(uint64_t{random()} << 32 | random())[0]));
  if (messenger_ == nullptr) return open();
  // gloo cannot be stopped while it connects, so if a peer is lost the thread is left to its timeout.
  std::packaged_task task([open = std::move(open)]() mutable { return std::exchange(open, nullptr)(); });
  std::future<std::unique_ptr<Transport>> opened = task.get_future();
  with_thread([&] { std::thread(std::move(task)).detach(); });
  for (const auto start = std::chrono::steady_clock::now(); opened.wait_for(20ms) != std::future_status::ready;) {
    check_wait(start, -1);
  }
  try {
    return opened.get();
  } catch (const std::exception&) {
    std::this_thread::sleep_for(20ms);  // for the watches, which may know more
    check_peers();
    throw;
  }
}

void Rendezvous::finish() {
  if (messenger_ != nullptr) {
    Batch& statuses = send_status({});
    start(statuses);
    for (const Batch& watch : watches_) await(watch);
    await_unwatched(statuses);
  }
  finished_ = true;
}

void Rendezvous::abort(const std::string& cause) {
  if (messenger_ == nullptr) return transport_.abort();
  if (!sent_status_) send_status(cause);
  stop_waiting();
}

std::vector<int> Rendezvous::peers() const {
  std::vector<int> ranks;
  for (int rank = 0; rank < transport_.size(); ++rank) {
    if (rank != transport_.rank()) ranks.push_back(rank);
  }
  return ranks;
}

void Rendezvous::watch(int peer) {
  Batch& watch = watches_.emplace_back();
  watch.messages.emplace_back(peer, try_to([&] { return messenger_->receive(statuses_[peer], peer, kStatus); }));
  start(watch);
}

Rendezvous::Batch& Rendezvous::send_status(const std::string& cause) {
  sent_status_ = true;
  const FixedString text(cause);
  const at::Tensor bytes = copy_of(&text, sizeof text);
  Batch& step = steps_.emplace_back();
  for (const int peer : peers()) {
    step.messages.emplace_back(peer, try_to([&] { return messenger_->send(bytes, peer, kStatus); }));
  }
  return step;
}

void Rendezvous::start(Batch& batch) {
  const auto await_all = [&batch] {
    try {
      for (const auto& [peer, message] : batch.messages) {
        batch.peer = peer;
        message.wait();
      }
      return true;
    } catch (const std::exception&) {
      return false;
    }
  };
  batch.arrived = with_thread([&] { return std::async(std::launch::async, await_all); });
}

void Rendezvous::await(const Batch& batch) const {
  const auto start = std::chrono::steady_clock::now();
  while (!is_ready(batch.arrived, 20ms)) check_wait(start, batch.peer);
  if (!batch.arrived.get()) std::this_thread::sleep_for(20ms);  // for the watches, which may know more
  check_peers();
  if (!batch.arrived.get()) throw lost({batch.peer});
}

// gloo may never fail a message that was being written when its peer died, and no watch is left to see that death.
void Rendezvous::await_unwatched(const Batch& batch) const {
  const auto start = std::chrono::steady_clock::now();
  // A peer may also have taken its message and left, so it must be found lost and awaited twice running.
  for (int lost_before = -1; !is_ready(batch.arrived, 200ms);) {
    const int peer = batch.peer;
    check_wait(start, peer);
    if (peer < 0 || !is_lost(peer)) continue;
    if (std::exchange(lost_before, peer) == peer) throw lost({peer});
  }
  await(batch);
}

bool Rendezvous::is_lost(int peer) const {
  try {
    messenger_->receive(at::zeros({1}, at::kChar), peer, kNeverSent);
    return false;
  } catch (const std::exception&) {
    return true;
  }
}

// `peer` is the one that is awaited, or negative if that is not known.
void Rendezvous::check_wait(std::chrono::steady_clock::time_point start, int peer) const {
  check_peers();
  const auto timeout = transport_.timeout();
  if (std::chrono::floor<std::chrono::milliseconds>(std::chrono::steady_clock::now() - start) >= timeout) {
    throw GroupFault(c10::str("timed out after ", timeout.count(), " ms waiting for ",
                              peer < 0 ? "a rank" : c10::str("rank ", peer), " to join the group's set-up"));
  }
  check_interrupt();
}

void Rendezvous::check_peers() const {
  std::vector<int> gone;
  for (const Batch& watch : watches_) {
    if (!is_ready(watch.arrived)) continue;
    if (!watch.arrived.get()) {
      gone.push_back(watch.peer);
    } else if (const auto cause = static_cast<const FixedString*>(statuses_.const_data_ptr())[watch.peer].str();
               !cause.empty()) {
      throw GroupFault(cause);
    }
  }
  if (!gone.empty()) throw lost(gone);
}

void Rendezvous::stop_waiting() {
  for (const std::list<Batch>* batches : {&watches_, &steps_}) {
    for (const Batch& batch : *batches) {
      if (!batch.arrived.valid() || is_ready(batch.arrived)) continue;
      for (const auto& [peer, message] : batch.messages) message.cancel();
      batch.arrived.wait();
    }
  }
}

}  // namespace flashcomm
