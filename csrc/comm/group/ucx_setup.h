#pragma once

#include <memory>
#include <string>

#include "comm/backends/backend.h"
#include "comm/group/rendezvous.h"
#include "comm/group/shm_setup.h"

namespace flashcomm {

struct UcxOutcome {
  std::unique_ptr<Backend> backend;
  std::string failure = {};  // why there is no back end
};

// Collective. Either every rank gets the back end, or none does and all get the same failure.
// The ranks of one host sum through shared memory first, where they can.
UcxOutcome connect_ucx(Rendezvous& ranks, const Hosts& hosts);

// A back end that can only tell routes.
std::unique_ptr<Backend> preview_ucx(const Transport& transport);

}  // namespace flashcomm
