// The choice of a group's back end.
#pragma once

#include <memory>
#include <string>

#include "comm/backends/backend.h"
#include "comm/group/rendezvous.h"
#include "common/tuning.h"

namespace flashcomm {

struct Choice {
  std::unique_ptr<Backend> backend;
  std::string reason;
  Tuning tuning = {};
  std::unique_ptr<Transport> transport = {};  // if the back end has one of its own
};

// Throws, before any rank is involved, if set-up cannot run now.
void check_ready_for_set_up(const Transport& transport, at::Device device);

// Collective. All ranks get the same back end and rank 0's tuning. The caller finishes the rendezvous, unless
// this does so before an error that all ranks raise together, after which they may try again.
Choice set_up_backend(Rendezvous& ranks, at::Device device);

// What `set_up_backend` is expected to choose, without talking to any other rank. Good only for telling routes.
Choice preview_backend(const Transport& transport, at::Device device);

}  // namespace flashcomm
