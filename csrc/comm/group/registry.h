#pragma once

#include <memory>
#include <string_view>

#include "comm/group/group.h"

namespace c10d {
class ProcessGroup;
}

namespace flashcomm {

// A transport over the c10d back end with which `group` serves `device`.
std::unique_ptr<Transport> transport_of(c10d::ProcessGroup& group, at::Device device);

// The group that c10d knows by `name`, for tensors on `device`. The pointer keeps the c10d group alive.
std::shared_ptr<Group> resolve_group(std::string_view name, at::Device device);

// Calls `body` with that group. Unlike `resolve_group`, it allocates nothing.
void with_group(std::string_view name, at::Device device, c10::function_ref<void(Group&)> body);

// As `resolve_group`, but null if the group has not been used with such a device.
std::shared_ptr<Group> find_group(std::string_view name, at::DeviceType device_type);

// Group::skip, for a call that does not show which device it was meant for.
void skip_on_every_device(std::string_view name, const std::string& error);

}  // namespace flashcomm
