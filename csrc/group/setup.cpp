#include "group/setup.h"

#include <torch/version.h>

#include <array>

#include "backends/ascend/ascend_backend.h"
#include "backends/c10d/c10d_backend.h"
#include "backends/shm/shm_backend.h"
#include "common/host.h"
#include "common/version.h"
#include "common/words.h"
#include "group/shm_setup.h"

namespace flashcomm {
namespace {

enum class Wish { kAuto, kShm, kC10d };

Wish wished_backend() {
  constexpr std::array kWishes = {"auto", "shm", "c10d"};
  return static_cast<Wish>(parse_word("FLASHCOMM_BACKEND", variable("FLASHCOMM_BACKEND", "auto"), kWishes));
}

bool wishes_check() {
  constexpr std::array kSwitch = {"off", "on"};
  return parse_word("FLASHCOMM_CHECK", variable("FLASHCOMM_CHECK", "off"), kSwitch) == 1;
}

[[noreturn]] void refuse_together(Rendezvous& ranks, const std::string& message) {
  ranks.finish();
  throw std::runtime_error("flashcomm: " + message);
}

void agree_on_settings(Rendezvous& ranks) {
  Settings settings = {{"flashcomm's build", build_name()},
                       {"torch's version", TORCH_VERSION},
                       {"FLASHCOMM_BACKEND", clean_word(variable("FLASHCOMM_BACKEND", "auto"))},
                       {"FLASHCOMM_CHECK", clean_word(variable("FLASHCOMM_CHECK", "off"))}};
  std::ranges::copy(host().settings(), std::back_inserter(settings));
  if (const std::string difference = first_difference(ranks.share(Hello(settings))); !difference.empty()) {
    refuse_together(ranks, difference + "; it must be the same on all ranks");
  }
  try {
    wished_backend();
    wishes_check();
  } catch (const std::invalid_argument&) {
    ranks.finish();
    throw;
  }
}

Choice c10d_because(const Transport& transport, const std::string& reason, at::Device device = at::kCPU) {
  return {std::make_unique<C10dBackend>(transport, device), reason + ", so " + transport.name() + " carries the data"};
}

Choice connect(Rendezvous& ranks, at::Device device) {
  const Transport& transport = ranks.transport();
  if (!device.is_cpu() || wished_backend() == Wish::kC10d) {
    Choice choice = preview_backend(transport, device);
    if (auto* ascend = dynamic_cast<AscendBackend*>(choice.backend.get())) ascend->connect();
    return choice;
  }
  auto [channel, obstacle] = connect_shm(ranks);
  if (channel) {
    return {std::make_unique<ShmBackend>(transport.rank(), transport.size(), std::move(channel)),
            "all ranks share memory"};
  }
  const std::string reason = "the ranks cannot share memory: " + obstacle;
  if (wished_backend() == Wish::kShm) refuse_together(ranks, "FLASHCOMM_BACKEND is 'shm', but " + reason);
  return c10d_because(transport, reason);
}

Tuning share_tuning(Rendezvous& ranks, const char* backend, at::Device device) {
  const Transport& transport = ranks.transport();
  Tuning tuning = transport.rank() == 0 ? host().load_tuning(backend, transport.size(), device.str()) : Tuning{};
  const auto [threshold, routes] = ranks.share(std::array{tuning.fc1_min_tokens, std::ssize(tuning.routes)})[0];
  tuning.routes.resize(routes);
  return {threshold, ranks.of_rank_0(tuning.routes)};
}

}  // namespace

void check_ready_for_set_up(const Transport& transport, at::Device device) {
  if (AscendBackend::serves(transport, device)) AscendBackend::check_not_capturing();
}

Choice set_up_backend(Rendezvous& ranks, at::Device device) {
  agree_on_settings(ranks);
  Choice choice = connect(ranks, device);
  if (auto* c10d = dynamic_cast<C10dBackend*>(choice.backend.get()); c10d != nullptr && wishes_check()) {
    c10d->check_calls();
  }
  choice.tuning = share_tuning(ranks, choice.backend->name(), device);
  return choice;
}

Choice preview_backend(Transport transport, at::Device device) {
  if (AscendBackend::serves(transport, device)) {
    return {std::make_unique<AscendBackend>(transport, device), "the tensors are on an NPU, in an HCCL group"};
  }
  if (!device.is_cpu()) return c10d_because(transport, "the tensors are on " + device.str(), device);
  if (wished_backend() == Wish::kC10d) return c10d_because(transport, "FLASHCOMM_BACKEND is c10d");
  return {std::make_unique<ShmBackend>(transport.rank(), transport.size(), nullptr),
          "expected, if all ranks share memory; warmup() or the first call settles it"};
}

}  // namespace flashcomm
