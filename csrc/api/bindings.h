// What the Python module needs of the library. These are exported, but are no part of the public interface.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "comm/profile/profile.h"
#include "common/fc1_rule.h"
#include "common/host.h"
#include "flashcomm/export.h"

namespace flashcomm::bindings {

FLASHCOMM_API void set_host(const Host& hooks);

// Each takes c10d's name for a group, and a device such as "npu:1".
FLASHCOMM_API void warm_up(const std::string& group, const std::string& device);
FLASHCOMM_API void skip_call(const std::string& group, const std::string& device, const std::string& error,
                             bool may_wait);
FLASHCOMM_API void begin_request(const std::string& group, const std::string& device);
FLASHCOMM_API void end_request(const std::string& group, const std::string& device);
FLASHCOMM_API void abandon_request(const std::string& group, const std::string& device, const std::string& error,
                                   bool may_wait);
FLASHCOMM_API void retune(const std::string& group, const std::string& device, Tuning tuning);
FLASHCOMM_API Thresholds thresholds(const std::string& group, const std::string& device);

// A route with only its words filled in.
FLASHCOMM_API TunedRoute tuned_route(const std::string& op, const std::string& dtype, const std::string& comm_mode,
                                     const std::string& wire);
// Those words.
FLASHCOMM_API std::array<std::string, 4> words_of(const TunedRoute& route);

// As in common/settings.h.
FLASHCOMM_API std::string trim(const std::string& text);
FLASHCOMM_API std::string normalize(const std::string& text);
FLASHCOMM_API size_t parse_choice(const std::string& setting, const std::string& text,
                                  const std::vector<std::string>& choices);
FLASHCOMM_API int64_t parse_integer(const std::string& setting, const std::string& text, int64_t min, int64_t max);

// As in common/fc1_rule.h.
FLASHCOMM_API Fc1Rule fc1_rule(const Fc1Pass& pass, const std::string& group, const std::string& device);
FLASHCOMM_API int64_t default_fc1_min_tokens(const std::string& device);

// As in profile/profile.h.
FLASHCOMM_API std::string cpu_name();
FLASHCOMM_API std::string default_profile_path(const ProfileKey& key);
FLASHCOMM_API std::optional<std::string> profile_path(const ProfileKey& key);
FLASHCOMM_API Profile read_profile(const std::string& path);

FLASHCOMM_API std::vector<std::string> cpu_kernels();
FLASHCOMM_API bool panels_match_aten();
FLASHCOMM_API const char* ascend_generation(const std::string& soc_name);

}  // namespace flashcomm::bindings
