#include "comm/group/shm_setup.h"

#include <optional>

#include "comm/backends/shm/fd_socket.h"

namespace flashcomm {
namespace {

// Half of Docker's default /dev/shm.
constexpr int64_t kSegmentBudget = int64_t{32} << 20;
// What a rank writes in a round: enough for a matmul tile of 1024 x 1024, down to what a full /dev/shm leaves.
constexpr int64_t kMaxCapacity = int64_t{4} << 20;
constexpr int64_t kMinCapacity = int64_t{64} << 10;

shm::Segment create_segment(int size, const std::string& name = {}) {
  int64_t capacity = kMaxCapacity;
  while (2 * capacity * size > kSegmentBudget) capacity /= 2;
  for (;; capacity /= 2) {
    try {
      return shm::Segment::create(shm::Channel::segment_bytes(size, capacity), name);
    } catch (const std::system_error& error) {
      if (error.code() != std::errc::no_space_on_device || capacity <= kMinCapacity) throw;
    }
  }
}

template <typename Step>
Failure first_system_error(Rendezvous& ranks, const Step& step) {
  return first_failure<std::system_error>(ranks, step);
}

std::unique_ptr<shm::Channel> join(const Transport& transport, const std::vector<int>& members, shm::Segment segment) {
  const auto position = static_cast<int>(std::ranges::find(members, transport.rank()) - members.begin());
  return std::make_unique<shm::Channel>(
      std::make_shared<shm::Segment>(std::move(segment)), position, members.size(),
      [&transport] { return transport.timeout(); }, members);
}

// The file never has a name, so no way of ending the ranks can leave it behind.
ShmOutcome connect_by_socket(Rendezvous& ranks, const std::vector<int>& members) {
  const Transport& transport = ranks.transport();
  const std::string name = shm::unique_name();
  std::optional<shm::FdSocket> receiver;
  Failure failure = first_system_error(ranks, [&] { receiver.emplace(name); });
  if (!receiver || failure) return {nullptr, failure};

  const std::vector<FixedString> addresses = ranks.all_gather_value(FixedString(name));
  uint64_t inode = 0;
  failure = first_system_error(ranks, [&] {
    if (transport.rank() != members[0]) return;
    const shm::Segment segment = create_segment(static_cast<int>(members.size()));
    inode = shm::inode_of(segment.file());
    for (const int member : members) shm::FdSocket::send(segment.file(), addresses[member].str());
  });
  if (failure) return {nullptr, failure};

  inode = ranks.all_gather_value(inode)[members[0]];
  std::unique_ptr<shm::Channel> channel;
  failure =
      first_system_error(ranks, [&] { channel = join(transport, members, shm::Segment(receiver->receive(inode))); });
  return {failure ? nullptr : std::move(channel), failure};
}

// For ranks that share /dev/shm but no network namespace, as containers may.
ShmOutcome connect_by_name(Rendezvous& ranks, const std::vector<int>& members) {
  const Transport& transport = ranks.transport();
  const std::string name = ranks.all_gather_value(FixedString(shm::unique_name()))[members[0]].str();
  // Whichever rank outlives the others removes the file.
  const std::shared_ptr<void> unlink_on_exit(nullptr, [&](void*) { shm::Segment::unlink(name); });
  Failure failure = first_system_error(ranks, [&] {
    if (transport.rank() == members[0]) create_segment(static_cast<int>(members.size()), name);
  });
  if (failure) return {nullptr, failure};

  std::unique_ptr<shm::Channel> channel;
  failure = first_system_error(ranks, [&] { channel = join(transport, members, shm::Segment::open(name)); });
  return {failure ? nullptr : std::move(channel), failure};
}

}  // namespace

Hosts find_hosts(Rendezvous& ranks) {
  const std::vector<FixedString> mounts = ranks.all_gather_value(FixedString(shm::mount_identity()));
  Hosts hosts;
  for (int rank = 0; rank < std::ssize(mounts); ++rank) {
    const auto host =
        std::ranges::find(hosts, mounts[rank].str(), [&](const auto& each) { return mounts[each[0]].str(); });
    (host == hosts.end() ? hosts.emplace_back() : *host).push_back(rank);
  }
  return hosts;
}

ShmOutcome connect_shm(Rendezvous& ranks, const Hosts& hosts) {
  if (std::ranges::any_of(hosts, [](const auto& host) { return host.size() > Rendezvous::kMaxWatchedRanks; })) {
    return {nullptr, {c10::str("shm serves at most ", Rendezvous::kMaxWatchedRanks, " ranks")}};
  }
  const auto is_mine = [&](const auto& host) { return std::ranges::count(host, ranks.transport().rank()) > 0; };
  const std::vector<int>& members = *std::ranges::find_if(hosts, is_mine);
  ShmOutcome outcome = connect_by_socket(ranks, members);
  if (!outcome.channel) outcome = connect_by_name(ranks, members);
  if (members.size() == 1 && hosts.size() > 1) outcome.channel.reset();
  return outcome;
}

}  // namespace flashcomm
