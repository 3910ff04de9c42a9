#pragma once

#include <unistd.h>

#include <cerrno>
#include <system_error>
#include <utility>

namespace flashcomm::shm {

[[noreturn]] inline void throw_errno(const char* action, int error = errno) {
  throw std::system_error(error, std::generic_category(), action);
}

// Owns a file descriptor.
class Descriptor {
 public:
  // Takes the result of a system call. If that failed, throws a std::system_error that starts with `action`.
  Descriptor(int fd, const char* action) : fd_(fd) {
    if (fd < 0) throw_errno(action);
  }
  Descriptor(Descriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Descriptor& operator=(Descriptor&&) = delete;
  ~Descriptor() {
    if (fd_ >= 0) close(fd_);
  }

  int get() const { return fd_; }

 private:
  int fd_;
};

}  // namespace flashcomm::shm
