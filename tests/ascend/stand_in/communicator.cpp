#include "communicator.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <climits>
#include <cstring>

#include "toolkit.h"

namespace stand_in {
namespace {

constexpr int64_t kMostRanks = 64;
constexpr int64_t kPieceBytes = int64_t{512} * 1024;

struct Slot {
  std::array<char, 256> what;
  std::array<std::byte, kPieceBytes> piece;
};

double apply(ReduceOp op, double a, double b) {
  switch (op) {
    case ReduceOp::kSum:
      return a + b;
    case ReduceOp::kProduct:
      return a * b;
    case ReduceOp::kMax:
      return std::max(a, b);
    case ReduceOp::kMin:
      return std::min(a, b);
  }
  throw Refusal("unknown reduction");
}

}  // namespace

// All zeros at first.
struct Communicator::Shared {
  std::atomic<uint32_t> arrived;
  std::atomic<uint32_t> round;
  std::atomic<bool> broken;
  alignas(64) std::array<Slot, kMostRanks> slots;
};

MeetingPoint MeetingPoint::create() {
  const int descriptor = memfd_create("hccl", MFD_CLOEXEC);
  require(descriptor >= 0, "cannot create shared memory");
  return {getpid(), descriptor};
}

Communicator::Communicator(MeetingPoint point, std::string name, int64_t size, int64_t rank, int64_t buffer_megabytes)
    : name(std::move(name)), size(size), rank(rank), buffer_megabytes(buffer_megabytes) {
  require(rank < size && size <= kMostRanks, "a communicator has at most 64 ranks");
  const std::string path = "/proc/" + std::to_string(point.process) + "/fd/" + std::to_string(point.descriptor);
  const int file = open(path.c_str(), O_RDWR | O_CLOEXEC);
  require(file >= 0, "cannot open " + path + ", the first rank's shared memory");
  const bool sized = ftruncate(file, sizeof(Shared)) == 0;
  void* memory = mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  close(file);
  require(sized && memory != MAP_FAILED, "cannot map shared memory");
  shared_.reset(static_cast<Shared*>(memory), [](Shared* shared) { munmap(shared, sizeof(Shared)); });
  wait_for_all();
  if (point.process == getpid()) close(point.descriptor);
}

void Communicator::wait_for_all() {
  const std::string seconds = setting("STAND_IN_TIMEOUT", "120");
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::duration<double>(std::stod(seconds));
  const uint32_t round = shared_->round;
  if (!shared_->broken && ++shared_->arrived == size) {
    shared_->arrived = 0;
    ++shared_->round;
    syscall(SYS_futex, &shared_->round, FUTEX_WAKE, INT_MAX);
  }
  while (shared_->round == round) {
    if (std::chrono::steady_clock::now() > deadline) shared_->broken = true;
    if (shared_->broken) throw Refusal("not every rank of " + name + " arrived within " + seconds + " s");
    const timespec nap{.tv_sec = 1, .tv_nsec = 0};
    syscall(SYS_futex, &shared_->round, FUTEX_WAIT, round, &nap);
  }
}

void Communicator::exchange(const std::string& what, const Tensor& mine, const Receiver& receive) {
  Slot& own = shared_->slots[rank];
  own.what[what.copy(own.what.data(), own.what.size() - 1)] = '\0';
  const int64_t element_bytes = size_of(mine.type);
  int64_t start = 0;
  do {
    const int64_t count = std::min(kPieceBytes / element_bytes, mine.count() - start);
    std::copy_n(mine.data() + start * element_bytes, count * element_bytes, own.piece.data());
    wait_for_all();
    std::string different;
    for (int64_t from = 0; from < size && different.empty(); ++from) {
      Slot& slot = shared_->slots[from];
      if (std::strcmp(slot.what.data(), own.what.data()) == 0) {
        receive(from, start, Tensor::contiguous(mine.type, {count}, slot.piece.data()));
      } else {
        different = "the ranks differ: this one has " + what + ", rank " + std::to_string(from) + " has ";
        different += slot.what.data();
      }
    }
    wait_for_all();
    require(different.empty(), different);
    start += count;
  } while (start < mine.count());
}

void Communicator::all_gather(const std::string& what, const Tensor& mine, const Tensor& all) {
  exchange(what, mine, [&](int64_t from, int64_t start, const Tensor& piece) {
    std::copy_n(piece.data(), piece.bytes(), all.data() + from * mine.bytes() + start * size_of(mine.type));
  });
}

void Communicator::all_to_all(const std::string& what, const Tensor& mine, const Tensor& theirs) {
  const int64_t part = mine.count() / size, first = rank * part, width = size_of(mine.type);
  exchange(what, mine, [&](int64_t from, int64_t start, const Tensor& piece) {
    const int64_t begin = std::max(start, first), end = std::min(start + piece.count(), first + part);
    if (begin >= end) return;
    std::copy_n(piece.data() + (begin - start) * width, (end - begin) * width,
                theirs.data() + (from * part + begin - first) * width);
  });
}

void Communicator::broadcast(const std::string& what, const Tensor& tensor, int64_t root) {
  exchange(what, tensor, [&](int64_t from, int64_t start, const Tensor& piece) {
    if (from == root) std::copy_n(piece.data(), piece.bytes(), tensor.data() + start * size_of(tensor.type));
  });
}

// Reduces as many elements as `out` has, from element `first` on.
void Communicator::reduce(const std::string& what, const Tensor& mine, ReduceOp op, int64_t first, const Tensor& out) {
  Values results(out.count());
  exchange(what, mine, [&](int64_t from, int64_t start, const Tensor& piece) {
    const int64_t begin = std::max(start, first);
    const int64_t end = std::min(start + piece.count(), first + out.count());
    if (begin >= end) return;
    double* result = &results[begin - first];
    for (const double value : piece.narrow(0, begin - start, end - begin).read()) {
      *result = from == 0 ? value : apply(op, *result, value);
      ++result;
    }
  });
  out.write(results);
}

void Communicator::all_reduce(const std::string& what, const Tensor& mine, ReduceOp op, const Tensor& out) {
  reduce(what, mine, op, 0, out);
}

void Communicator::reduce_scatter(const std::string& what, const Tensor& mine, ReduceOp op, const Tensor& out) {
  reduce(what, mine, op, rank * out.count(), out);
}

}  // namespace stand_in
