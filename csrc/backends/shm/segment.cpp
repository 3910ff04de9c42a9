#include "backends/shm/segment.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <random>
#include <system_error>
#include <utility>

namespace flashcomm::shm {
namespace {

std::string path_of(const std::string& name) {
  return "/dev/shm/" + name;
}

[[noreturn]] void fail(const char* action, int error = errno) {
  throw std::system_error(error, std::generic_category(), action);
}

flock lock_on(int seat) {
  flock lock{};
  lock.l_type = F_WRLCK;
  lock.l_whence = SEEK_SET;
  lock.l_start = seat;
  lock.l_len = 1;
  return lock;
}

}  // namespace

std::string Segment::unique_name() {
  std::random_device random;
  return "flashcomm-" + std::to_string(random()) + "-" + std::to_string(random());
}

Segment Segment::create(const std::string& name, size_t bytes) {
  Segment segment(name, O_CREAT | O_EXCL);
  try {
    int error = EINTR;
    while (error == EINTR) error = posix_fallocate(segment.fd_, 0, static_cast<off_t>(bytes));
    if (error != 0) fail("cannot reserve memory in /dev/shm", error);
    segment.map(bytes);
  } catch (...) {
    unlink(name);
    throw;
  }
  return segment;
}

Segment Segment::open(const std::string& name) {
  Segment segment(name, 0);
  struct stat status{};
  if (fstat(segment.fd_, &status) != 0) fail("cannot read the size of the segment");
  segment.map(status.st_size);
  return segment;
}

void Segment::unlink(const std::string& name) {
  ::unlink(path_of(name).c_str());
}

Segment::Segment(const std::string& name, int flags)
    : fd_(::open(path_of(name).c_str(), flags | O_RDWR | O_CLOEXEC | O_NOFOLLOW, S_IRUSR | S_IWUSR)) {
  if (fd_ < 0) fail("cannot open the segment in /dev/shm");
}

Segment::Segment(Segment&& other) noexcept
    : fd_(std::exchange(other.fd_, -1)), data_(std::exchange(other.data_, nullptr)), size_(other.size_) {}

Segment::~Segment() {
  if (data_ != nullptr) munmap(data_, size_);
  if (fd_ >= 0) close(fd_);
}

void Segment::map(size_t bytes) {
  void* address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd_, 0);
  if (address == MAP_FAILED) fail("cannot map the segment");
  data_ = static_cast<std::byte*>(address);
  size_ = bytes;
}

void Segment::take_seat(int seat) const {
  flock lock = lock_on(seat);
  if (fcntl(fd_, F_SETLK, &lock) != 0) fail("cannot lock the segment");
}

bool Segment::seat_is_taken(int seat) const {
  flock lock = lock_on(seat);
  if (fcntl(fd_, F_GETLK, &lock) != 0) fail("cannot read the segment's locks");
  return lock.l_type != F_UNLCK;
}

}  // namespace flashcomm::shm
