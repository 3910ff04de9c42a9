#pragma once

#include <cstdint>
#include <string>

#include "comm/backends/shm/descriptor.h"

namespace flashcomm::shm {

// Passes a file descriptor to another process, over an abstract Unix socket, which leaves nothing on disk and is
// reachable from the same network namespace. Nothing here waits. Failures throw std::system_error.
class FdSocket {
 public:
  explicit FdSocket(const std::string& name);

  static void send(const Descriptor& file, const std::string& name);
  // The file with this inode number, which must have been sent already. Anyone may send, so others are dropped.
  Descriptor receive(uint64_t inode) const;

 private:
  Descriptor socket_;
};

}  // namespace flashcomm::shm
