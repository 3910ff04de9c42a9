#include "group/shm_setup.h"

#include <optional>

#include "backends/shm/inbox.h"

namespace flashcomm {
namespace {

// Half of Docker's default /dev/shm.
constexpr int64_t kSegmentBudget = int64_t{32} << 20;
// What a rank writes in a round: enough for a matmul tile of 1024 x 1024, down to what a full /dev/shm leaves.
constexpr int64_t kLargestCapacity = int64_t{4} << 20;
constexpr int64_t kSmallestCapacity = int64_t{64} << 10;

shm::Segment create_segment(int size, const std::string& name = {}) {
  int64_t capacity = kLargestCapacity;
  while (2 * capacity * size > kSegmentBudget) capacity /= 2;
  for (;; capacity /= 2) {
    try {
      return shm::Segment::create(shm::Channel::segment_bytes(size, capacity), name);
    } catch (const std::system_error& error) {
      if (error.code() != std::errc::no_space_on_device || capacity <= kSmallestCapacity) throw;
    }
  }
}

// Runs `step` on every rank. Returns the first rank's failure, on all of them, or nothing.
template <typename Step>
std::string first_failure(Rendezvous& ranks, const Step& step) {
  Text mine;
  try {
    step();
  } catch (const std::system_error& error) {
    mine = Text("rank " + std::to_string(ranks.transport().rank()) + " " + error.what());
  }
  for (const Text& failure : ranks.share(mine)) {
    if (!failure.str().empty()) return failure.str();
  }
  return {};
}

std::unique_ptr<shm::Channel> join(const Transport& transport, shm::Segment segment) {
  return std::make_unique<shm::Channel>(std::make_shared<shm::Segment>(std::move(segment)), transport.rank(),
                                        transport.size(), [transport] { return transport.timeout(); });
}

// The file never has a name, so no way of ending the ranks can leave it behind.
ShmOutcome connect_by_socket(Rendezvous& ranks) {
  const Transport& transport = ranks.transport();
  const std::string name = shm::unique_name();
  std::optional<shm::Inbox> inbox;
  std::string obstacle = first_failure(ranks, [&] { inbox.emplace(name); });
  if (!inbox || !obstacle.empty()) return {nullptr, obstacle};

  const std::vector<Text> inboxes = ranks.share(Text(name));
  uint64_t inode = 0;
  obstacle = first_failure(ranks, [&] {
    if (transport.rank() != 0) return;
    const shm::Segment segment = create_segment(transport.size());
    inode = shm::inode_of(segment.file());
    for (const Text& address : inboxes) shm::Inbox::send(segment.file(), address.str());
  });
  if (!obstacle.empty()) return {nullptr, obstacle};

  inode = ranks.share(inode)[0];
  std::unique_ptr<shm::Channel> channel;
  obstacle = first_failure(ranks, [&] { channel = join(transport, shm::Segment(inbox->receive(inode))); });
  return {obstacle.empty() ? std::move(channel) : nullptr, obstacle};
}

// For ranks that share /dev/shm but no network namespace, as containers may.
ShmOutcome connect_by_name(Rendezvous& ranks) {
  const Transport& transport = ranks.transport();
  const std::string name = ranks.share(Text(shm::unique_name()))[0].str();
  // Whichever rank outlives the others removes the file.
  const std::shared_ptr<void> unlink_on_exit(nullptr, [&](void*) { shm::Segment::unlink(name); });
  std::string obstacle = first_failure(ranks, [&] {
    if (transport.rank() == 0) create_segment(transport.size(), name);
  });
  if (!obstacle.empty()) return {nullptr, obstacle};

  std::unique_ptr<shm::Channel> channel;
  obstacle = first_failure(ranks, [&] { channel = join(transport, shm::Segment::open(name)); });
  return {obstacle.empty() ? std::move(channel) : nullptr, obstacle};
}

}  // namespace

ShmOutcome connect_shm(Rendezvous& ranks) {
  if (ranks.transport().size() > Rendezvous::kMostWatchedRanks) {
    return {nullptr, c10::str("shm serves at most ", Rendezvous::kMostWatchedRanks, " ranks")};
  }
  const std::vector<Text> mounts = ranks.share(Text(shm::mount_identity()));  // host names prove nothing
  for (size_t rank = 1; rank < mounts.size(); ++rank) {
    if (mounts[rank].str() != mounts[0].str())
      return {nullptr, c10::str("rank ", rank, " has another /dev/shm than rank 0")};
  }
  ShmOutcome outcome = connect_by_socket(ranks);
  return outcome.channel ? std::move(outcome) : connect_by_name(ranks);
}

}  // namespace flashcomm
