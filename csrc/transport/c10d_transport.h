#pragma once

#include <memory>

#include "transport/transport.h"

namespace flashcomm {

// A transport over the collectives of a c10d back end, which it does not own.
std::unique_ptr<Transport> make_c10d_transport(c10d::Backend& backend);

}  // namespace flashcomm
