// Finds UCX, and opens it on the network interface that the group uses.
#pragma once

#include <memory>
#include <stdexcept>
#include <string>

#include "comm/backends/ucx/api.h"

namespace flashcomm::ucx {

// UCX cannot be used. The message continues "rank N".
struct Unavailable : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A worker, which is one rank's end of all its connections, with the context that it lives in.
struct Opened {
  const Api& api;
  std::unique_ptr<Context, void (*)(Context*)> context;
  std::unique_ptr<Worker, void (*)(Worker*)> worker;
  bool uses_rdma = false;

  // Throws Unavailable, saying what could not be done, unless `status` is kOk.
  void check(Status status, const std::string& action) const;
};

// Uses the library that FLASHCOMM_UCX names, or else that of the `ucx` extra.
Opened open_worker();

// The interface that gloo picks: GLOO_SOCKET_IFNAME, or the one with the host name's address, or the loopback.
std::string group_interface();

}  // namespace flashcomm::ucx
