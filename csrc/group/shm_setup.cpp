#include "group/shm_setup.h"

#include <optional>

#include "backends/shm/fd_socket.h"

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

// Runs `step` on every rank. Returns the first rank's failure, on all of them, or nothing.
template <typename Step>
std::string first_failure(Rendezvous& ranks, const Step& step) {
  FixedString mine;
  try {
    step();
  } catch (const std::system_error& error) {
    mine = FixedString("rank " + std::to_string(ranks.transport().rank()) + " " + error.what());
  }
  for (const FixedString& failure : ranks.all_gather_value(mine)) {
    if (!failure.str().empty()) return failure.str();
  }
  return {};
}

std::unique_ptr<shm::Channel> join(const Transport& transport, shm::Segment segment) {
  return std::make_unique<shm::Channel>(std::make_shared<shm::Segment>(std::move(segment)), transport.rank(),
                                        transport.size(), [&transport] { return transport.timeout(); });
}

// The file never has a name, so no way of ending the ranks can leave it behind.
ShmOutcome connect_by_socket(Rendezvous& ranks) {
  const Transport& transport = ranks.transport();
  const std::string name = shm::unique_name();
  std::optional<shm::FdSocket> receiver;
  std::string failure = first_failure(ranks, [&] { receiver.emplace(name); });
  if (!receiver || !failure.empty()) return {nullptr, failure};

  const std::vector<FixedString> addresses = ranks.all_gather_value(FixedString(name));
  uint64_t inode = 0;
  failure = first_failure(ranks, [&] {
    if (transport.rank() != 0) return;
    const shm::Segment segment = create_segment(transport.size());
    inode = shm::inode_of(segment.file());
    for (const FixedString& address : addresses) shm::FdSocket::send(segment.file(), address.str());
  });
  if (!failure.empty()) return {nullptr, failure};

  inode = ranks.all_gather_value(inode)[0];
  std::unique_ptr<shm::Channel> channel;
  failure = first_failure(ranks, [&] { channel = join(transport, shm::Segment(receiver->receive(inode))); });
  return {failure.empty() ? std::move(channel) : nullptr, failure};
}

// For ranks that share /dev/shm but no network namespace, as containers may.
ShmOutcome connect_by_name(Rendezvous& ranks) {
  const Transport& transport = ranks.transport();
  const std::string name = ranks.all_gather_value(FixedString(shm::unique_name()))[0].str();
  // Whichever rank outlives the others removes the file.
  const std::shared_ptr<void> unlink_on_exit(nullptr, [&](void*) { shm::Segment::unlink(name); });
  std::string failure = first_failure(ranks, [&] {
    if (transport.rank() == 0) create_segment(transport.size(), name);
  });
  if (!failure.empty()) return {nullptr, failure};

  std::unique_ptr<shm::Channel> channel;
  failure = first_failure(ranks, [&] { channel = join(transport, shm::Segment::open(name)); });
  return {failure.empty() ? std::move(channel) : nullptr, failure};
}

}  // namespace

ShmOutcome connect_shm(Rendezvous& ranks) {
  if (ranks.transport().size() > Rendezvous::kMaxWatchedRanks) {
    return {nullptr, c10::str("shm serves at most ", Rendezvous::kMaxWatchedRanks, " ranks")};
  }
  const std::vector<FixedString> mounts =
      ranks.all_gather_value(FixedString(shm::mount_identity()));  // equal host names do not mean shared memory
  for (size_t rank = 1; rank < mounts.size(); ++rank) {
    if (mounts[rank].str() != mounts[0].str())
      return {nullptr, c10::str("rank ", rank, " has another /dev/shm than rank 0")};
  }
  ShmOutcome outcome = connect_by_socket(ranks);
  return outcome.channel ? std::move(outcome) : connect_by_name(ranks);
}

}  // namespace flashcomm
