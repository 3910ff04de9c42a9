#include "comm/group/setup.h"

#include <torch/version.h>

#include <array>

#include "comm/backends/c10d/c10d_backend.h"
#include "comm/backends/shm/shm_backend.h"
#include "comm/backends/vendor.h"
#include "comm/group/first_failure.h"
#include "comm/group/shm_setup.h"
#include "comm/group/ucx_setup.h"
#include "comm/profile/profile.h"
#include "common/host.h"
#include "common/settings.h"
#include "common/version.h"

namespace flashcomm {
namespace {

constexpr const char* kUcxAdvice =
    "; every host needs flashcomm's extra, pip install \".[ucx]\", and its TCP ports open to the others";

enum class CpuBackend { kAuto, kShm, kC10d, kUcx };

CpuBackend requested_backend() {
  constexpr std::array kNames = {"auto", "shm", "c10d", "ucx"};
  return static_cast<CpuBackend>(env_choice("FLASHCOMM_BACKEND", kNames));
}

bool check_is_requested() {
  constexpr std::array kOffOn = {"off", "on"};
  return env_choice("FLASHCOMM_CHECK", kOffOn) == 1;
}

const Vendor* vendor_for(const Transport& transport, at::Device device) {
  const Vendor* vendor = vendor_of(transport.c10d_backend());
  return vendor != nullptr && vendor->device_type == device.type() ? vendor : nullptr;
}

[[noreturn]] void refuse_together(Rendezvous& ranks, const std::string& message) {
  ranks.finish();
  throw std::runtime_error("flashcomm: " + message);
}

void agree_on_settings(Rendezvous& ranks) {
  Settings settings = {{"flashcomm's build", build_name()},
                       {"torch's version", TORCH_VERSION},
                       {"FLASHCOMM_BACKEND", normalize(env_text("FLASHCOMM_BACKEND", "auto"))},
                       {"FLASHCOMM_CHECK", normalize(env_text("FLASHCOMM_CHECK", "off"))}};
  std::ranges::copy(host().settings(), std::back_inserter(settings));
  if (const std::string difference = first_difference(ranks.all_gather_value(Handshake(settings)));
      !difference.empty()) {
    refuse_together(ranks, difference + "; it must be the same on all ranks");
  }
  try {
    requested_backend();
    check_is_requested();
  } catch (const std::invalid_argument&) {
    ranks.finish();
    throw;
  }
}

Choice c10d_because(const Transport& transport, const std::string& reason, at::Device device = at::kCPU) {
  return {std::make_unique<C10dBackend>(transport, device), reason + ", so " + transport.name() + " carries the data"};
}

// `choose` gets a transport that is the back end's alone.
template <typename Choose>
Choice on_own_transport(Rendezvous& ranks, const Choose& choose) {
  std::unique_ptr<Transport> transport = ranks.open_transport();
  Choice choice = choose(*transport);
  choice.transport = std::move(transport);
  return choice;
}

// For ranks that cannot share memory, and `why` not.
Choice without_shm(Rendezvous& ranks, const Hosts& hosts, const Failure& why) {
  const Transport& transport = ranks.transport();
  const std::string reason = "the ranks cannot share memory: " + why.text;
  if (requested_backend() == CpuBackend::kShm) refuse_together(ranks, "FLASHCOMM_BACKEND is 'shm', but " + reason);
  // Connections of its own would take descriptors too.
  if (why.lacks_descriptors) return c10d_because(transport, reason);
  if (hosts.size() == 1)
    return on_own_transport(ranks, [&](const Transport& own) { return c10d_because(own, reason); });
  auto [backend, failure] = connect_ucx(ranks, hosts);
  if (backend) return {std::move(backend), c10::str("the ranks are on ", hosts.size(), " hosts, and all have UCX")};
  if (transport.rank() == 0) {
    host().warn(c10::str("the ranks are on ", hosts.size(), " hosts and ", transport.name(),
                         " carries their sums, which is slow, because ", failure, kUcxAdvice));
  }
  return on_own_transport(ranks, [&](const Transport& own) { return c10d_because(own, reason + ", and " + failure); });
}

Choice choose_backend(Rendezvous& ranks, at::Device device) {
  const Transport& transport = ranks.transport();
  if (!device.is_cpu() || requested_backend() == CpuBackend::kC10d) {
    return on_own_transport(ranks, [&](const Transport& own) { return preview_backend(own, device); });
  }
  if (const Failure failure = first_failure<std::system_error>(ranks, shm::mount_identity)) {
    if (requested_backend() == CpuBackend::kUcx) refuse_together(ranks, failure.text);
    return without_shm(ranks, {}, failure);
  }
  const Hosts hosts = find_hosts(ranks);
  if (requested_backend() == CpuBackend::kUcx) {
    auto [backend, failure] = connect_ucx(ranks, hosts);
    if (!backend) refuse_together(ranks, "FLASHCOMM_BACKEND is 'ucx', but " + failure + kUcxAdvice);
    return {std::move(backend), "FLASHCOMM_BACKEND is ucx"};
  }
  if (hosts.size() > 1)
    return without_shm(ranks, hosts, {c10::str("rank ", hosts[1][0], " has another /dev/shm than rank 0")});
  auto [channel, failure] = connect_shm(ranks, hosts);
  if (!channel) return without_shm(ranks, hosts, failure);
  return {std::make_unique<ShmBackend>(transport.rank(), transport.size(), std::move(channel)),
          "all ranks share memory"};
}

Tuning own_tuning(const Transport& transport, const char* backend, at::Device device) {
  const Vendor* vendor = vendor_for(transport, device);
  const std::string hardware = device.is_cpu()     ? cpu_name()
                               : vendor != nullptr ? vendor->chip_name()
                                                   : host().device_name(device.str());
  return load_profile({hardware, backend, transport.size()}).value_or(Profile{}).tuning;
}

Tuning broadcast_tuning(Rendezvous& ranks, const char* backend, at::Device device) {
  Tuning tuning = ranks.transport().rank() == 0 ? own_tuning(ranks.transport(), backend, device) : Tuning{};
  const auto [fc1, overlap, routes] = ranks.all_gather_value(
      std::array{tuning.fc1_min_tokens, tuning.overlap_min_tokens, std::ssize(tuning.routes)})[0];
  tuning.routes.resize(routes);
  return {fc1, overlap, ranks.broadcast(tuning.routes)};
}

}  // namespace

void check_ready_for_set_up(const Transport& transport, at::Device device) {
  if (const Vendor* vendor = vendor_for(transport, device)) vendor->check_ready_for_set_up();
}

Choice set_up_backend(Rendezvous& ranks, at::Device device) {
  agree_on_settings(ranks);
  Choice choice = choose_backend(ranks, device);
  choice.backend->connect(check_is_requested());
  choice.tuning = broadcast_tuning(ranks, choice.backend->name(), device);
  return choice;
}

Choice preview_backend(const Transport& transport, at::Device device) {
  if (const Vendor* vendor = vendor_for(transport, device)) {
    return {vendor->make_backend(transport, device), vendor->reason};
  }
  if (!device.is_cpu()) return c10d_because(transport, "the tensors are on " + device.str(), device);
  if (requested_backend() == CpuBackend::kC10d) return c10d_because(transport, "FLASHCOMM_BACKEND is c10d");
  if (requested_backend() == CpuBackend::kUcx) return {preview_ucx(transport), "FLASHCOMM_BACKEND is ucx"};
  return {std::make_unique<ShmBackend>(transport.rank(), transport.size(), nullptr),
          "expected, if all ranks share memory; warmup() or the first call settles it"};
}

}  // namespace flashcomm
