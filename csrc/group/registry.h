#pragma once

#include <memory>
#include <string_view>

#include "group/group.h"

namespace flashcomm {

// The group that c10d knows by `name`, for tensors on `device`. The pointer keeps the c10d group alive.
std::shared_ptr<Group> resolve_group(std::string_view name, at::Device device);

}  // namespace flashcomm
