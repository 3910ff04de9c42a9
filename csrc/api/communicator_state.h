#pragma once

#include <map>
#include <mutex>

#include "comm/group/group.h"
#include "flashcomm/communicator.h"

namespace flashcomm {

// What the copies of a Communicator share: a Group for each type of device.
class CommunicatorState {
 public:
  explicit CommunicatorState(c10d::ProcessGroup& group) : process_group_(&group) {}
  explicit CommunicatorState(c10d::Backend& backend) : backend_(&backend) {}

  static CommunicatorState& of(const Communicator& communicator);

  // `device`, or the one that the group is for; with the current index if it is an accelerator that names none.
  at::Device device_or_default(std::optional<at::Device> device) const;
  at::DeviceType default_device_type() const;
  Group& group_for(at::Device device);
  // Counts a call that was refused before its group was known, against the group of the default device.
  void skip(const std::string& error);
  Thresholds thresholds(at::DeviceType type);

 private:
  friend class Communicator;

  std::shared_ptr<void> owner_;  // first, so that it outlives the groups
  c10d::ProcessGroup* process_group_ = nullptr;
  c10d::Backend* backend_ = nullptr;
  std::mutex mutex_;
  std::map<at::DeviceType, Group> groups_;
};

}  // namespace flashcomm
