#pragma once

#include <cstddef>
#include <string>

namespace flashcomm::shm {

// A mapping of a file in /dev/shm that only this user can open. Failures throw std::system_error.
class Segment {
 public:
  static std::string unique_name();
  // Reserves every page, so that a full /dev/shm fails here and never as a SIGBUS later.
  static Segment create(const std::string& name, size_t bytes);
  static Segment open(const std::string& name);
  // Existing mappings stay valid, and the memory goes with the last of them.
  static void unlink(const std::string& name);

  Segment(Segment&& other) noexcept;
  Segment& operator=(Segment&&) = delete;
  ~Segment();

  std::byte* data() const { return data_; }
  size_t size() const { return size_; }

  // A seat is a POSIX lock on one byte of the file. The kernel frees it when its process dies, forked children do not
  // inherit it, and it shows across PID namespaces. A process cannot see its own locks.
  void take_seat(int seat) const;
  bool seat_is_taken(int seat) const;

 private:
  Segment(const std::string& name, int flags);
  void map(size_t bytes);

  int fd_ = -1;
  std::byte* data_ = nullptr;
  size_t size_ = 0;
};

}  // namespace flashcomm::shm
