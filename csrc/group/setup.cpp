#include "group/setup.h"

#include <array>
#include <cstdlib>
#include <system_error>

#include "backends/ascend/ascend_backend.h"
#include "backends/c10d/c10d_backend.h"
#include "backends/shm/shm_backend.h"
#include "common/host.h"
#include "common/words.h"

namespace flashcomm {
namespace {

constexpr int kMostShmRanks = 64;
// Half of Docker's default /dev/shm.
constexpr int64_t kSegmentBudget = int64_t{32} << 20;
// What a rank writes in a round: enough for a matmul tile of 1024 x 1024, down to what a full /dev/shm leaves.
constexpr int64_t kLargestCapacity = int64_t{4} << 20;
constexpr int64_t kSmallestCapacity = int64_t{64} << 10;

enum class Wish : int32_t { kAuto, kShm, kC10d };
constexpr std::array kWishes = {"auto", "shm", "c10d"};

// A string that can be sent to the other ranks.
struct Text {
  char chars[160] = {};

  Text() = default;
  explicit Text(const std::string& text) { text.copy(chars, sizeof chars - 1); }
  std::string str() const { return chars; }
};

std::string typed_wish() {
  const char* text = std::getenv("FLASHCOMM_BACKEND");
  return text != nullptr && *text != '\0' ? text : "auto";
}

Wish parse_wish(const std::string& text) {
  return static_cast<Wish>(parse_word("FLASHCOMM_BACKEND", text, kWishes));
}

Wish agree_on_wish(const std::vector<Text>& typed) {
  const Wish wish = parse_wish(typed[0].str());
  for (size_t rank = 1; rank < typed.size(); ++rank) {
    TORCH_CHECK(parse_wish(typed[rank].str()) == wish, "flashcomm: FLASHCOMM_BACKEND is '", typed[0].str(),
                "' on rank 0 but '", typed[rank].str(), "' on rank ", rank, "; set it alike on all ranks");
  }
  return wish;
}

shm::Segment create_segment(const std::string& name, int size) {
  int64_t capacity = kLargestCapacity;
  while (2 * capacity * size > kSegmentBudget) capacity /= 2;
  for (;; capacity /= 2) {
    try {
      return shm::Segment::create(name, shm::Channel::segment_bytes(size, capacity));
    } catch (const std::system_error& error) {
      if (error.code() != std::errc::no_space_on_device || capacity <= kSmallestCapacity) throw;
    }
  }
}

// Runs `step` on every rank. Returns the first rank's failure, on all of them, or nothing.
template <typename Step>
std::string first_failure(const Transport& transport, const Step& step) {
  Text mine;
  try {
    step();
  } catch (const std::system_error& error) {
    mine = Text("rank " + std::to_string(transport.rank()) + " " + error.what());
  }
  for (const Text& failure : transport.share(mine)) {
    if (!failure.str().empty()) return failure.str();
  }
  return {};
}

// Ranks share memory if they can all open a file that rank 0 has just made; host names prove nothing.
// On failure the back end is null.
Choice connect_shm(const Transport& transport) {
  const int rank = transport.rank(), size = transport.size();
  if (size > kMostShmRanks) return {nullptr, "shm serves at most " + std::to_string(kMostShmRanks) + " ranks"};

  const std::string name = transport.share(Text(shm::Segment::unique_name()))[0].str();
  // Whichever rank outlives the others removes the file.
  const std::shared_ptr<void> unlink_on_exit(nullptr, [&](void*) { shm::Segment::unlink(name); });
  std::unique_ptr<shm::Channel> channel;
  const auto join = [&](shm::Segment segment) {
    channel = std::make_unique<shm::Channel>(std::make_shared<shm::Segment>(std::move(segment)), rank, size,
                                             [transport] { return transport.timeout(); });
  };
  std::string failure = first_failure(transport, [&] {
    if (rank == 0) join(create_segment(name, size));
  });
  if (failure.empty()) {
    failure = first_failure(transport, [&] {
      if (rank != 0) join(shm::Segment::open(name));
    });
  }
  if (!failure.empty()) return {nullptr, "the ranks cannot share memory: " + failure};
  return {std::make_unique<ShmBackend>(rank, size, std::move(channel)), "all ranks share memory"};
}

Choice c10d_because(const Transport& transport, const std::string& reason, at::Device device = at::kCPU) {
  return {std::make_unique<C10dBackend>(transport, device), reason + ", so " + transport.name() + " carries the data"};
}

Choice connect(const Transport& transport, at::Device device) {
  if (!device.is_cpu()) {
    Choice choice = preview_backend(transport, device);
    if (auto* ascend = dynamic_cast<AscendBackend*>(choice.backend.get())) ascend->connect();
    return choice;
  }
  const Wish wish = agree_on_wish(transport.share(Text(typed_wish())));
  if (wish == Wish::kC10d) return preview_backend(transport, device);
  Choice shm = connect_shm(transport);
  if (shm.backend) return shm;
  TORCH_CHECK(wish == Wish::kAuto, "flashcomm: FLASHCOMM_BACKEND is 'shm', but ", shm.reason);
  return c10d_because(transport, shm.reason);
}

Tuning share_tuning(const Transport& transport, const char* backend, at::Device device) {
  Tuning tuning = transport.rank() == 0 ? host().load_tuning(backend, transport.size(), device.str()) : Tuning{};
  const auto [threshold, routes] =
      transport.share(std::array{tuning.fc1_min_tokens, std::ssize(tuning.routes)}, device)[0];
  tuning.routes.resize(routes);
  return {threshold, transport.of_rank_0(tuning.routes, device)};
}

}  // namespace

Choice set_up_backend(Transport transport, at::Device device) {
  Choice choice = connect(transport, device);
  choice.tuning = share_tuning(transport, choice.backend->name(), device);
  return choice;
}

Choice preview_backend(Transport transport, at::Device device) {
  if (AscendBackend::serves(transport, device)) {
    return {std::make_unique<AscendBackend>(transport, device), "the tensors are on an NPU, in an HCCL group"};
  }
  if (!device.is_cpu()) return c10d_because(transport, "the tensors are on " + device.str(), device);
  if (parse_wish(typed_wish()) == Wish::kC10d) return c10d_because(transport, "FLASHCOMM_BACKEND is c10d");
  return {std::make_unique<ShmBackend>(transport.rank(), transport.size(), nullptr),
          "expected, if all ranks share memory; warmup() or the first call settles it"};
}

}  // namespace flashcomm
