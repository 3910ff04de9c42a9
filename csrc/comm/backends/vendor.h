// Back ends that belong to one vendor's devices. Each registers itself, so that no other code names it.
#pragma once

#include <memory>
#include <vector>

#include "comm/backends/backend.h"
#include "comm/transport/transport.h"

namespace flashcomm {

struct Vendor {
  at::DeviceType device_type;
  const char* reason;  // why its back end is chosen, for `explain`
  // Whether a c10d back end is the vendor's own collective library.
  bool (*owns)(c10d::Backend& backend);
  // Throws, before any rank is involved, if set-up cannot run now.
  void (*check_ready_for_set_up)();
  // Such as "Ascend910B3", as torch calls the current device.
  std::string (*chip_name)();
  // Talks to no other rank.
  std::unique_ptr<Backend> (*make_backend)(const Transport& transport, at::Device device);
};

// Filled while the library loads.
inline std::vector<const Vendor*>& vendors() {
  static auto& registered = *new std::vector<const Vendor*>();
  return registered;
}

// Null if there is none.
inline const Vendor* vendor_of(c10d::Backend* backend) {
  for (const Vendor* vendor : vendors()) {
    if (backend != nullptr && vendor->owns(*backend)) return vendor;
  }
  return nullptr;
}

}  // namespace flashcomm
