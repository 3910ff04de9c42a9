#pragma once

#include <memory>
#include <string>

#include "comm/backends/shm/channel.h"
#include "comm/group/first_failure.h"

namespace flashcomm {

struct ShmOutcome {
  std::unique_ptr<shm::Channel> channel;
  Failure failure = {};  // why there is no channel
};

// Collective. A host is a set of ranks with one /dev/shm; equal host names do not mean shared memory.
Hosts find_hosts(Rendezvous& ranks);

// Collective. Either every rank gets a channel to the ranks of its host, or none does and all get the same failure.
// A rank that is alone on one of several hosts needs none.
ShmOutcome connect_shm(Rendezvous& ranks, const Hosts& hosts);

}  // namespace flashcomm
