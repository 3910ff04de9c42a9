#pragma once

#include <memory>

#include "comm/transport/transport.h"

namespace c10d {
class ProcessGroup;
}

namespace flashcomm {

// A transport over the collectives of a c10d back end, which it does not own. `group` lends it a store.
std::unique_ptr<Transport> make_c10d_transport(c10d::Backend& backend, const c10d::ProcessGroup* group = nullptr);

}  // namespace flashcomm
