#include "api/bindings.h"

#include "comm/group/registry.h"
#include "common/settings.h"
#include "kernels/kernels.h"

namespace flashcomm::bindings {

void set_host(const Host& hooks) {
  host() = hooks;
}

void warm_up(const std::string& group, const std::string& device) {
  resolve_group(group, at::Device(device))->warm_up();
}

void skip_call(const std::string& group, const std::string& device, const std::string& error, bool may_wait) {
  resolve_group(group, at::Device(device))->skip(error, may_wait);
}

void begin_request(const std::string& group, const std::string& device) {
  resolve_group(group, at::Device(device))->begin_request();
}

void end_request(const std::string& group, const std::string& device) {
  resolve_group(group, at::Device(device))->end_request();
}

void abandon_request(const std::string& group, const std::string& device, const std::string& error, bool may_wait) {
  resolve_group(group, at::Device(device))->abandon_request(error, may_wait);
}

void retune(const std::string& group, const std::string& device, Tuning tuning) {
  resolve_group(group, at::Device(device))->retune(std::move(tuning));
}

Thresholds thresholds(const std::string& group, const std::string& device) {
  const auto found = find_group(group, at::Device(device).type());
  return found ? found->thresholds() : Thresholds{};
}

TunedRoute tuned_route(const std::string& op, const std::string& dtype, const std::string& comm_mode,
                       const std::string& wire) {
  TunedRoute route{.op = parse_op(op), .comm_mode = parse_comm_mode(comm_mode), .wire = parse_wire(wire)};
  dtype.copy(route.dtype, sizeof route.dtype - 1);
  return route;
}

std::array<std::string, 4> words_of(const TunedRoute& route) {
  return {name_of(route.op), route.dtype, name_of(route.comm_mode), name_of(route.wire)};
}

std::string trim(const std::string& text) {
  return std::string(flashcomm::trim(text));
}

std::string normalize(const std::string& text) {
  return flashcomm::normalize(text);
}

size_t parse_choice(const std::string& setting, const std::string& text, const std::vector<std::string>& choices) {
  std::vector<const char*> words(choices.size());
  std::ranges::transform(choices, words.begin(), [](const std::string& choice) { return choice.c_str(); });
  return flashcomm::parse_choice(setting, text, words);
}

int64_t parse_integer(const std::string& setting, const std::string& text, int64_t min, int64_t max) {
  return flashcomm::parse_integer(setting, text, min, max);
}

Fc1Rule fc1_rule(const Fc1Pass& pass, const std::string& group, const std::string& device) {
  return flashcomm::fc1_rule(pass, [&] { return thresholds(group, device); });
}

int64_t default_fc1_min_tokens(const std::string& device) {
  return flashcomm::default_fc1_min_tokens(at::Device(device).is_cpu());
}

std::string cpu_name() {
  return flashcomm::cpu_name();
}

std::string default_profile_path(const ProfileKey& key) {
  return flashcomm::default_profile_path(key);
}

std::optional<std::string> profile_path(const ProfileKey& key) {
  return flashcomm::profile_path(key);
}

Profile read_profile(const std::string& path) {
  return flashcomm::read_profile(path);
}

std::vector<std::string> cpu_kernels() {
  std::vector<std::string> names;
  for (const auto& build : kernels::available()) names.emplace_back(build.name);
  return names;
}

bool panels_match_aten() {
  return kernels::panels_match_aten(Dtype::kFloat32);
}

}  // namespace flashcomm::bindings
