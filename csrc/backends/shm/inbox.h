#pragma once

#include <cstdint>
#include <string>

#include "backends/shm/descriptor.h"

namespace flashcomm::shm {

// Passes a file that has no name to another process. It is an abstract Unix socket, which leaves nothing on disk and is
// reachable from the same network namespace. Nothing here waits. Failures throw std::system_error.
class Inbox {
 public:
  explicit Inbox(const std::string& name);

  static void send(const Descriptor& file, const std::string& name);
  // The file with this inode number, which must have been sent already. Anyone may send, so others are dropped.
  Descriptor receive(uint64_t inode) const;

 private:
  Descriptor socket_;
};

}  // namespace flashcomm::shm
