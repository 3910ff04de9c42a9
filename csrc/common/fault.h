#pragma once

#include <stdexcept>
#include <string>

namespace flashcomm {

// An error that breaks a group, and that every rank learns of without further help.
class GroupFault : public std::runtime_error {
 public:
  explicit GroupFault(const std::string& cause) : std::runtime_error(kPrefix + cause) {}

  const char* cause() const { return what() + sizeof kPrefix - 1; }

 private:
  static constexpr char kPrefix[] = "flashcomm: ";
};

inline std::runtime_error broken_group(const std::string& cause) {
  return std::runtime_error("flashcomm: this group is broken, so create a new one: " + cause);
}

}  // namespace flashcomm
