// The file in which `flashcomm tune` keeps its measurements. docs/tuning.md has its format, and Python writes it.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "common/tuning.h"

namespace flashcomm {

// What a profile was measured on.
struct ProfileKey {
  std::string hardware;
  std::string backend;
  int64_t group_size = 0;

  bool operator==(const ProfileKey&) const = default;
};

struct Profile {
  ProfileKey key;
  Tuning tuning;
};

// A name that tells one model of CPU from another. Virtual machines give CPUs vague names, hence its numbers.
std::string cpu_name();

std::filesystem::path default_profile_path(const ProfileKey& key);
// The file that FLASHCOMM_PROFILE names, or else the default one; nothing if it is "off".
std::optional<std::filesystem::path> profile_path(const ProfileKey& key);

// Throws std::invalid_argument, which says what is wrong with "it".
Profile read_profile(const std::filesystem::path& path);

// The profile that a group should follow. One that cannot be used gets a warning.
std::optional<Profile> load_profile(const ProfileKey& key);

}  // namespace flashcomm
