#pragma once

#include <c10/core/Device.h>
#include <c10/util/Exception.h>
#include <c10/util/intrusive_ptr.h>

#include <memory>
#include <optional>
#include <string>

#include "flashcomm/export.h"

namespace c10d {
class Backend;
class ProcessGroup;
}  // namespace c10d

namespace flashcomm {

class CommunicatorState;

// flashcomm's state for a group of ranks that the caller made. The group needs no name and no registration.
//
// Make one for each group on every rank, and keep it: its first op, or `warmup`, sets it up. Copies share the state.
// Calls that take turns may come from any thread; two at once break the group.
class FLASHCOMM_API Communicator {
 public:
  // The group or back end must outlive the communicator and its copies.
  explicit Communicator(c10d::ProcessGroup& group);
  explicit Communicator(c10d::Backend& backend);

  // Keeps a group or back end alive.
  template <typename GroupOrBackend>
  explicit Communicator(c10::intrusive_ptr<GroupOrBackend> owner) : Communicator(checked(owner.get())) {
    keep(std::make_shared<c10::intrusive_ptr<GroupOrBackend>>(std::move(owner)));
  }

  int rank() const;
  int size() const;

  // In these two, `device` is where the tensors will be: by default the current device of an HCCL or NCCL group, and
  // otherwise the CPU.

  // Does the set-up that the first op would otherwise do. All ranks must call it. It must precede a graph capture.
  void warmup(std::optional<c10::Device> device = {}) const;
  // "shm", "c10d" or "ascend"; before set-up, what is expected. It talks to no other rank.
  std::string backend_name(std::optional<c10::Device> device = {}) const;

 private:
  friend class CommunicatorState;

  template <typename T>
  static T& checked(T* pointer) {
    TORCH_CHECK_VALUE(pointer != nullptr, "flashcomm: the group is null");
    return *pointer;
  }
  void keep(std::shared_ptr<void> owner);

  std::shared_ptr<CommunicatorState> state_;
};

}  // namespace flashcomm
