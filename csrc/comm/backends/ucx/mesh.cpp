#include "comm/backends/ucx/mesh.h"

#include <poll.h>
#include <sched.h>

#include <algorithm>
#include <cstring>

#include "common/fault.h"
#include "common/host.h"
#include "common/rows.h"

namespace flashcomm::ucx {
namespace {

using namespace std::chrono_literals;

// With its header a piece fits one of UCX's TCP segments, so UCX need not put it together again. Over RDMA, UCX cuts a
// message by itself, and a piece only bounds the memory in which it does that.
constexpr int64_t kTcpPieceBytes = int64_t{60} << 10, kRdmaPieceBytes = int64_t{1} << 20;
// A step of up to this size fits the sockets' buffers, and so travels with no help.
constexpr int64_t kSmallStepBytes = int64_t{64} << 10;

// A wait polls for this long, and then sleeps between checks.
constexpr auto kPollTime = 2ms;
constexpr int kSleepMilliseconds = 20;
// Waking for every packet would take much of a core from the matmul.
constexpr auto kBackgroundPeriod = 1ms;
// A rank may exit as soon as its last step is done, when the data for others is still on the link. So a closed
// connection is a fault only once nothing has arrived for this long.
constexpr auto kSilence = 400ms;
constexpr auto kConnectTime = 20s;

// A transfer of no bytes is still a message.
int64_t at_least_one(int64_t bytes) {
  return std::max<int64_t>(bytes, 1);
}

}  // namespace

bool Mesh::Step::is_done() const {
  return outbox.unsent == 0 && outbox.failed == nullptr &&
         std::ranges::all_of(missing, [](int64_t bytes) { return bytes == 0; });
}

Mesh::Mesh(int rank, int size, Timeout timeout)
    : rank_(rank), timeout_(std::move(timeout)), peers_(size), ucx_(open_worker()) {
  notices_.api = &ucx_.api;
  const auto on_message = [](void* mesh, const void* header_bytes, size_t header_size, void* data, size_t bytes,
                             const void*) {
    Header header;
    if (header_size == sizeof header) {
      std::memcpy(&header, header_bytes, sizeof header);
      static_cast<Mesh*>(mesh)->receive(header, {static_cast<const std::byte*>(data), bytes});
    }
    return Status::kOk;
  };
  const HandlerParams handler{.on_message = on_message, .argument = this};
  ucx_.check(ucx_.api.worker_set_am_recv_handler(ucx_.worker.get(), &handler), "receive with UCX");
  ucx_.check(ucx_.api.worker_get_efd(ucx_.worker.get(), &events_), "wait on UCX");
  background_ = std::thread([this] { keep_moving(); });
}

Mesh::~Mesh() {
  {
    const Lock lock(mutex_);
    is_closing_ = true;
  }
  has_work_.notify_one();
  background_.join();
}

Address Mesh::address() const {
  void* address = nullptr;
  size_t bytes = 0;
  ucx_.check(ucx_.api.worker_get_address(ucx_.worker.get(), &address, &bytes), "get its UCX address");
  Address copy{};
  std::memcpy(copy.data(), address, std::min(bytes, copy.size()));
  ucx_.api.worker_release_address(ucx_.worker.get(), address);
  if (bytes > copy.size()) throw Unavailable("has too many devices for UCX; name some in UCX_NET_DEVICES");
  return copy;
}

void Mesh::connect(const std::vector<Address>& addresses) {
  Lock lock(mutex_);
  const auto unreachable = [](size_t peer) { return "reach rank " + std::to_string(peer) + " with UCX"; };
  peers_[rank_].greeted = true;
  for (int peer = 0; peer < std::ssize(peers_); ++peer) {
    if (peer == rank_) continue;
    const EndpointParams params{
        .address = addresses[peer].data(),
        .on_error = [](void* which, Endpoint*, Status) { static_cast<Peer*>(which)->lost = Clock::now(); },
        .argument = &peers_[peer]};
    ucx_.check(ucx_.api.ep_create(ucx_.worker.get(), &params, &peers_[peer].endpoint), unreachable(peer));
  }
  tell_all({.kind = Kind::kHello});
  const auto deadline = Clock::now() + std::min<std::chrono::milliseconds>(kConnectTime, timeout_() / 2);
  for (;; sleep(lock)) {
    progress();
    const auto silent = std::ranges::find(peers_, false, &Peer::greeted);
    if (silent == peers_.end()) return;
    if (silent->lost || Clock::now() > deadline) throw Unavailable("cannot " + unreachable(silent - peers_.begin()));
  }
}

void Mesh::begin_call(const Signature& signature) {
  const Lock lock(mutex_);
  if (!cause_.empty()) throw broken_group(cause_);
  signature_ = signature;
}

uint64_t Mesh::post(std::span<const Transfer> sends, std::span<const Transfer> receives,
                    std::shared_ptr<void> buffers) {
  const Lock lock(mutex_);
  const uint64_t number = ++steps_posted_;
  if (!ended_.empty()) {
    auto spare = ended_.extract(ended_.begin());
    spare.key() = number;
    steps_.insert(std::move(spare));
  }
  Step& step = steps_[number];
  step.call = signature_;
  step.outbox.api = &ucx_.api;
  step.outbox.clear();
  step.receives.assign(receives.begin(), receives.end());
  step.missing.clear();
  step.buffers = std::move(buffers);
  step.is_large = false;
  for (const Transfer& from : step.receives) {
    step.missing.push_back(at_least_one(from.bytes));
    step.is_large |= from.bytes > kSmallStepBytes;
  }
  const int64_t piece = ucx_.uses_rdma ? kRdmaPieceBytes : kTcpPieceBytes;
  for (const Transfer& to : sends) {
    for (int64_t offset = 0; offset < at_least_one(to.bytes); offset += piece) {
      send(to.peer, step.outbox, {Kind::kData, rank_, number, offset, signature_}, to.data + offset,
           std::min(piece, to.bytes - offset));
    }
  }
  step.is_large |= step.outbox.unsent > 0;
  const auto [first, end] = early_.equal_range(number);
  for (auto early = first; early != end; ++early) deliver(step, early->second.header, early->second.data);
  early_.erase(first, end);
  if (step.is_large || steps_.size() > 1) progress();
  if (needs_background()) has_work_.notify_one();
  return number;
}

void Mesh::wait(uint64_t number) {
  Lock lock(mutex_);
  const Step& step = steps_.at(number);
  const auto start = Clock::now();
  for (auto checked = start; step.call.number < broken_from_ && !step.is_done();) {
    const bool moved = ucx_.api.worker_progress(ucx_.worker.get()) != 0;
    if (const auto now = Clock::now(); now - checked > std::chrono::milliseconds(kSleepMilliseconds)) {
      checked = now;
      if (const std::string failure = failure_of(step, start); !failure.empty()) break_locked(failure);
      lock.unlock();
      check_interrupt();
      lock.lock();
    } else if (!moved && now - start < kPollTime) {
      lock.unlock();
      sched_yield();
      lock.lock();
    } else if (!moved) {
      sleep(lock);
    }
  }
  check_not_broken(step.call);
  ended_.insert(steps_.extract(number)).position->second.buffers.reset();
}

// Why the step cannot end well; empty if it still may.
std::string Mesh::failure_of(const Step& step, Clock::time_point waiting_since) const {
  if (step.is_done()) return {};
  const auto now = Clock::now();
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    const Peer& peer = peers_[rank];
    if (peer.has_skipped(step.call)) return describe_refusal(rank, step.call, peer.skipped_error);
    if (peer.lost && now - std::max(*peer.lost, last_arrival_) > kSilence) {
      return "rank " + std::to_string(rank) + " died, exited or left the group before the end of " +
             describe(step.call);
    }
  }
  // A send also fails when its peer dies, which is the better thing to report.
  if (const auto* failed = step.outbox.failed;
      failed != nullptr && !peers_[failed->peer].lost && now - waiting_since > kSilence) {
    return "rank " + std::to_string(rank_) + " could not send " + describe(step.call) + " to rank " +
           std::to_string(failed->peer) + ": " + ucx_.api.status_string(failed->status);
  }
  const auto timeout = timeout_();
  if (std::chrono::floor<std::chrono::milliseconds>(now - waiting_since) < timeout) return {};
  const auto awaited = std::ranges::find_if(step.missing, [](int64_t bytes) { return bytes > 0; });
  const std::string whom =
      awaited == step.missing.end()
          ? "the link to carry "
          : "rank " + std::to_string(step.receives[awaited - step.missing.begin()].peer) + " to join ";
  return "timed out after " + std::to_string(timeout.count()) + " ms waiting for " + whom + describe(step.call);
}

void Mesh::skip_call(uint64_t number, const std::string& error) {
  const Lock lock(mutex_);
  peers_[rank_].note_skip(number, error);
  tell_all({.kind = Kind::kSkip, .step = number}, error);
}

void Mesh::break_with(uint64_t first, const std::string& cause) {
  const Lock lock(mutex_);
  break_locked(first, cause);
}

uint64_t Mesh::oldest_call() {
  const Lock lock(mutex_);
  return oldest_call_locked();
}

uint64_t Mesh::oldest_call_locked() const {
  return steps_.empty() ? signature_.number : steps_.begin()->second.call.number;
}

void Mesh::break_locked(uint64_t first, const std::string& cause) {
  if (first >= broken_from_) return;
  broken_from_ = first;
  if (cause_.empty()) {
    cause_ = cause;
    is_own_fault_ = true;
  }
  tell_all({.kind = Kind::kBreak, .step = first}, cause_);
}

void Mesh::check_not_broken(const Signature& call) const {
  if (call.number < broken_from_) return;
  if (is_own_fault_) throw GroupFault(cause_);
  throw broken_group(cause_);
}

// A message to a peer that is lost counts as sent: `failure_of` judges the loss.
void Mesh::send(int peer, Outbox& outbox, const Header& header, const void* data, int64_t bytes) {
  if (peers_[peer].lost || peers_[peer].endpoint == nullptr) return;
  const auto on_done = [](void* request, Status status, void* argument) {
    auto* sent = static_cast<Outbox::Message*>(argument);
    sent->status = status;
    if (status != Status::kOk) sent->outbox->failed = sent;
    --sent->outbox->unsent;
    sent->outbox->api->request_free(request);
  };
  Outbox::Message& message = outbox.messages.emplace_back(Outbox::Message{header, &outbox, peer});
  const RequestParams params{.mask = RequestParams::kCallback | RequestParams::kArgument | RequestParams::kFlags,
                             .flags = RequestParams::kEager,
                             .on_done = on_done,
                             .argument = &message};
  const void* result =
      ucx_.api.am_send_nbx(peers_[peer].endpoint, 0, &message.header, sizeof header, data, bytes, &params);
  if (is_request(result)) {
    ++outbox.unsent;
  } else if (result != nullptr && &outbox == &notices_) {
    peers_[peer].lost = Clock::now();
  } else if (result != nullptr) {
    message.status = static_cast<Status>(reinterpret_cast<intptr_t>(result));
    outbox.failed = &message;
  }
}

void Mesh::tell_all(const Header& header, const std::string& text) {
  if (notices_.unsent == 0) {
    notices_.clear();
    notice_texts_.clear();
  }
  const std::string& kept = notice_texts_.emplace_back(text);
  Header mine = header;
  mine.sender = rank_;
  for (int peer = 0; peer < std::ssize(peers_); ++peer) {
    if (peer != rank_) send(peer, notices_, mine, kept.empty() ? nullptr : kept.data(), std::ssize(kept));
  }
  if (needs_background()) has_work_.notify_one();
}

void Mesh::receive(const Header& header, std::span<const std::byte> data) {
  if (header.sender < 0 || header.sender >= std::ssize(peers_)) return;
  last_arrival_ = Clock::now();
  Peer& peer = peers_[header.sender];
  const auto text = [data] { return std::string(reinterpret_cast<const char*>(data.data()), data.size()); };
  switch (header.kind) {
    case Kind::kHello:
      peer.greeted = true;
      return;
    case Kind::kSkip:
      peer.note_skip(header.step, text());
      return;
    case Kind::kBreak:
      if (cause_.empty()) cause_ = text();
      broken_from_ = std::min(broken_from_, header.step);
      return;
    case Kind::kData:
      if (const auto step = steps_.find(header.step); step != steps_.end()) return deliver(step->second, header, data);
      if (header.call.number < broken_from_)
        early_.emplace(header.step, EarlyMessage{header, {data.begin(), data.end()}});
  }
}

void Mesh::deliver(Step& step, const Header& header, std::span<const std::byte> data) {
  if (step.call != header.call) {
    if (const Peer& peer = peers_[header.sender]; peer.has_skipped(step.call)) {
      return break_locked(describe_refusal(header.sender, step.call, peer.skipped_error));
    }
    if (const Peer& self = peers_[rank_]; self.has_skipped(header.call)) {
      return break_locked(header.call.number, describe_refusal(rank_, header.call, self.skipped_error));
    }
    return break_locked(describe_mismatch(rank_, step.call, header.sender, header.call));
  }
  const auto into = std::ranges::find(step.receives, header.sender, &Transfer::peer);
  if (into == step.receives.end() || header.offset < 0 || std::ssize(data) > into->bytes - header.offset ||
      at_least_one(std::ssize(data)) > step.missing[into - step.receives.begin()]) {
    return break_locked("rank " + std::to_string(header.sender) + " sent what does not fit " + describe(step.call));
  }
  std::ranges::copy(data, into->data + header.offset);
  step.missing[into - step.receives.begin()] -= at_least_one(std::ssize(data));
}

void Mesh::progress() {
  while (ucx_.api.worker_progress(ucx_.worker.get()) != 0) {
  }
}

// Until there may be progress to make, or it is time for a check.
void Mesh::sleep(Lock& lock) {
  if (ucx_.api.worker_arm(ucx_.worker.get()) == Status::kBusy) return;
  is_waiting_ = true;
  lock.unlock();
  pollfd events{.fd = events_, .events = POLLIN, .revents = 0};
  poll(&events, 1, kSleepMilliseconds);
  lock.lock();
  is_waiting_ = false;
}

bool Mesh::needs_background() const {
  const auto is_moving = [](const auto& entry) { return entry.second.is_large && !entry.second.is_done(); };
  return notices_.unsent > 0 || (cause_.empty() && std::ranges::any_of(steps_, is_moving));
}

void Mesh::keep_moving() {
  Lock lock(mutex_);
  for (;;) {
    has_work_.wait(lock, [this] { return is_closing_ || needs_background(); });
    if (has_work_.wait_for(lock, kBackgroundPeriod, [this] { return is_closing_; })) return;
    if (!is_waiting_) progress();  // it would take the event that the sleeper waits for
  }
}

}  // namespace flashcomm::ucx
