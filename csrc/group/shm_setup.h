#pragma once

#include <memory>
#include <string>

#include "backends/shm/channel.h"
#include "group/rendezvous.h"

namespace flashcomm {

struct ShmOutcome {
  std::unique_ptr<shm::Channel> channel;
  std::string failure = {};  // why there is no channel
};

// Collective. Either every rank gets a channel, or none does and all get the same failure.
ShmOutcome connect_shm(Rendezvous& ranks);

}  // namespace flashcomm
