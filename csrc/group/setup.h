// The choice of a group's back end.
#pragma once

#include <memory>
#include <string>

#include "backends/backend.h"
#include "backends/c10d/transport.h"
#include "common/tuning.h"

namespace flashcomm {

struct Choice {
  std::unique_ptr<Backend> backend;
  std::string reason;
  Tuning tuning = {};
};

// Collective. All ranks get the same back end and rank 0's tuning, or the same error.
Choice set_up_backend(Transport transport, at::Device device);

// What `set_up_backend` is expected to choose, without talking to any other rank. Good only for telling routes.
Choice preview_backend(Transport transport, at::Device device);

}  // namespace flashcomm
