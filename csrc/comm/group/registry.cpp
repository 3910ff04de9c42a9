#include "comm/group/registry.h"

#include <pthread.h>

#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

#include <thread>
#include <utility>
#include <vector>

#include "comm/transport/c10d_transport.h"

namespace flashcomm {
namespace {

using Owner = c10::intrusive_ptr<c10d::ProcessGroup>;

// c10d reuses names after a destroy, so state is keyed by the group object, and weakly, so that a destroy frees it.
struct Entry {
  Entry(const Owner& owner, std::unique_ptr<Transport> transport, at::Device device)
      : owner(owner), device_type(device.type()), group(std::move(transport), device) {}

  c10::weak_intrusive_ptr<c10d::ProcessGroup> owner;
  at::DeviceType device_type;
  Group group;
};

Owner find_owner(std::string_view name) {
  try {
    return c10d::resolve_process_group(std::string(name));
  } catch (const c10::Error&) {
    TORCH_CHECK_VALUE(false, "flashcomm: no process group is named '", name,
                      "'; pass group.group_name of a group that has not been destroyed");
  }
}

std::mutex entries_mutex;
// Never destroyed: at exit, c10d's own state may already be gone.
auto& entries = *new std::vector<std::shared_ptr<Entry>>();

bool is_watching = false;

// Leaves the groups that were destroyed, and returns the others. If there are none, the watch ends.
std::vector<std::shared_ptr<Entry>> sweep() {
  std::vector<std::shared_ptr<Entry>> live;
  const std::scoped_lock lock(entries_mutex);
  for (const auto& entry : entries) {
    if (entry->group.is_inherited()) continue;
    if (entry->owner.expired()) {
      entry->group.leave();
    } else {
      live.push_back(entry);
    }
  }
  is_watching = !live.empty();
  return live;
}

// A rank that makes no further call in a group must not leave its peers waiting there. It may have destroyed the group,
// which c10d tells nobody. Or it has met a death in another group, which gloo shows only to the dead rank's neighbours.
void watch_groups(uint64_t faults) {
  for (;;) {
    // Read before the sleep, which gives all of a dead rank's connections the time to close.
    const uint64_t earlier_faults = std::exchange(faults, Group::count_faults());
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
    const auto live = sweep();
    if (live.empty()) return;
    if (faults == earlier_faults) continue;
    for (const auto& entry : live) entry->group.report_lost_peer();  // may wait for the store, so not under the lock
  }
}

void start_watching() {
  const auto in_child = [] {
    is_watching = false;
    entries_mutex.unlock();
  };
  [[maybe_unused]] static const int once =
      pthread_atfork([] { entries_mutex.lock(); }, [] { entries_mutex.unlock(); }, in_child);
  try {
    if (!is_watching) std::thread(watch_groups, Group::count_faults()).detach();
    is_watching = true;
  } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): set-up needs threads too, and tells all ranks
  }
}

Group* existing_group(const Owner& owner, at::DeviceType device_type) {
  for (const auto& entry : entries) {
    if (entry->owner._unsafe_get_target() == owner.get() && entry->device_type == device_type) return &entry->group;
  }
  return nullptr;
}

Group& group_of(const Owner& owner, at::Device device) {
  const std::scoped_lock lock(entries_mutex);
  std::erase_if(entries, [](const auto& entry) { return entry->owner.expired() && !entry->group.is_inherited(); });
  if (Group* group = existing_group(owner, device.type())) return *group;
  if (device.is_cpu()) start_watching();
  return entries.emplace_back(std::make_shared<Entry>(owner, transport_of(*owner, device), device))->group;
}

}  // namespace

std::unique_ptr<Transport> transport_of(c10d::ProcessGroup& group, at::Device device) {
  const auto devices = group.getDeviceTypes();
  TORCH_CHECK_VALUE(std::ranges::count(devices, device.type(), &at::Device::type) > 0, "flashcomm: the tensors are on ",
                    device, ", which this ", group.getBackendName(), " group does not serve");
  return make_c10d_transport(*group.getBackend(device.type()), &group);
}

std::shared_ptr<Group> resolve_group(std::string_view name, at::Device device) {
  const auto owner = std::make_shared<Owner>(find_owner(name));
  return {owner, &group_of(*owner, device)};
}

void with_group(std::string_view name, at::Device device, c10::function_ref<void(Group&)> body) {
  const Owner owner = find_owner(name);
  body(group_of(owner, device));
}

std::shared_ptr<Group> find_group(std::string_view name, at::DeviceType device_type) {
  const auto owner = std::make_shared<Owner>(find_owner(name));
  const std::scoped_lock lock(entries_mutex);
  return {owner, existing_group(*owner, device_type)};
}

void skip_on_every_device(std::string_view name, const std::string& error) {
  const Owner owner = find_owner(name);
  for (const at::Device device : owner->getDeviceTypes()) {
    const std::shared_ptr<Group> used = find_group(name, device.type());
    if (used || device.is_cpu()) (used ? *used : group_of(owner, device)).skip(error, /*may_wait=*/false);
  }
}

}  // namespace flashcomm
