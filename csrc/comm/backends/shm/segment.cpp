#include "comm/backends/shm/segment.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <fstream>
#include <random>

namespace flashcomm::shm {
namespace {

constexpr const char* kFolder = "/dev/shm/";

int open_file(const std::string& name, int flags) {
  return open((kFolder + name).c_str(), flags | O_RDWR | O_CLOEXEC | O_NOFOLLOW, S_IRUSR | S_IWUSR);
}

Descriptor create_file(const std::string& name) {
  return {open_file(name, O_CREAT | O_EXCL), "cannot create a file in /dev/shm"};
}

Descriptor create_nameless_file() {
  if (const int fd = open_file("", O_TMPFILE | O_EXCL); fd >= 0) return {fd, ""};
  const std::string name = unique_name();  // some sandboxes have no O_TMPFILE
  Descriptor file = create_file(name);
  Segment::unlink(name);
  return file;
}

struct stat status_of(const Descriptor& file) {
  struct stat status{};
  if (fstat(file.get(), &status) != 0) throw_errno("cannot read the status of the segment");
  return status;
}

flock lock_on(int rank) {
  flock lock{};
  lock.l_type = F_WRLCK;
  lock.l_whence = SEEK_SET;
  lock.l_start = rank;
  lock.l_len = 1;
  return lock;
}

}  // namespace

std::string unique_name() {
  std::random_device random;
  return "flashcomm-" + std::to_string(random()) + "-" + std::to_string(random());
}

std::string mount_identity() {
  std::string boot;
  std::ifstream file("/proc/sys/kernel/random/boot_id");
  if (!file && (errno == EMFILE || errno == ENFILE)) throw_errno("has no free file descriptor; see ulimit -n");
  file >> boot;
  struct stat status{};
  return stat(kFolder, &status) == 0 ? boot + "/" + std::to_string(status.st_dev) : boot;
}

uint64_t inode_of(const Descriptor& file) {
  return status_of(file).st_ino;
}

Segment Segment::create(size_t bytes, const std::string& name) {
  Descriptor file = name.empty() ? create_nameless_file() : create_file(name);
  try {
    int error = EINTR;
    while (error == EINTR) error = posix_fallocate(file.get(), 0, static_cast<off_t>(bytes));
    if (error != 0) throw_errno("cannot reserve memory in /dev/shm", error);
    return Segment(std::move(file));
  } catch (...) {
    if (!name.empty()) unlink(name);
    throw;
  }
}

Segment Segment::open(const std::string& name) {
  return Segment({open_file(name, 0), "cannot open the segment in /dev/shm"});
}

void Segment::unlink(const std::string& name) {
  ::unlink((kFolder + name).c_str());
}

Segment::Segment(Descriptor file) : file_(std::move(file)) {
  const struct stat status = status_of(file_);
  if (status.st_uid != geteuid()) throw_errno("cannot use another user's segment", EACCES);
  void* address = mmap(nullptr, status.st_size, PROT_READ | PROT_WRITE, MAP_SHARED, file_.get(), 0);
  if (address == MAP_FAILED) throw_errno("cannot map the segment");
  data_ = static_cast<std::byte*>(address);
  size_ = status.st_size;
}

Segment::Segment(Segment&& other) noexcept
    : file_(std::move(other.file_)), data_(std::exchange(other.data_, nullptr)), size_(other.size_) {}

Segment::~Segment() {
  if (data_ != nullptr) munmap(data_, size_);
}

void Segment::lock_rank(int rank) const {
  flock lock = lock_on(rank);
  if (fcntl(file_.get(), F_SETLK, &lock) != 0) throw_errno("cannot lock the segment");
}

bool Segment::is_rank_locked(int rank) const {
  flock lock = lock_on(rank);
  if (fcntl(file_.get(), F_GETLK, &lock) != 0) throw_errno("cannot read the segment's locks");
  return lock.l_type != F_UNLCK;
}

}  // namespace flashcomm::shm
