#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "comm/backends/shm/descriptor.h"

namespace flashcomm::shm {

// "flashcomm-" and random digits.
std::string unique_name();

// Tells this process's /dev/shm from every other: from another host's, and from another mount on this one.
std::string mount_identity();

// A mapping of a file in /dev/shm that only this user can open. Failures throw std::system_error.
class Segment {
 public:
  // Reserves every page, so that a full /dev/shm fails here and never as a SIGBUS later. Without a `name` the file is
  // in no directory, so it goes with its last user however they end.
  static Segment create(size_t bytes, const std::string& name = {});
  static Segment open(const std::string& name);
  // Existing mappings stay valid.
  static void unlink(const std::string& name);

  // Maps the whole of a file that this user owns.
  explicit Segment(Descriptor file);
  Segment(Segment&& other) noexcept;
  Segment& operator=(Segment&&) = delete;
  ~Segment();

  std::byte* data() const { return data_; }
  size_t size() const { return size_; }
  const Descriptor& file() const { return file_; }

  // A rank shows that it is alive by a POSIX lock on one byte of the file. The kernel frees the lock when its process
  // dies, forked children do not inherit it, and it shows across PID namespaces. A process cannot see its own locks.
  void lock_rank(int rank) const;
  bool is_rank_locked(int rank) const;

 private:
  Descriptor file_;
  std::byte* data_ = nullptr;
  size_t size_ = 0;
};

uint64_t inode_of(const Descriptor& file);

}  // namespace flashcomm::shm
