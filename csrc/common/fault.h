#pragma once

#include <stdexcept>
#include <string>
#include <string_view>

namespace flashcomm {

// An error that breaks a group, and that every rank learns of without further help.
class GroupFault : public std::runtime_error {
 public:
  // Hearsay is a cause that an earlier call or another rank has found.
  explicit GroupFault(const std::string& cause, bool is_hearsay = false)
      : std::runtime_error((is_hearsay ? "flashcomm: this group is broken, so create a new one: " : "flashcomm: ") +
                           cause),
        cause_size_(cause.size()) {}

  std::string cause() const {
    const std::string_view message = what();
    return std::string(message.substr(message.size() - cause_size_));
  }

 private:
  size_t cause_size_;
};

inline GroupFault broken_group(const std::string& cause) {
  return GroupFault(cause, /*is_hearsay=*/true);
}

}  // namespace flashcomm
