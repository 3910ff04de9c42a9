// What the ranks of a group compare at set-up.
#pragma once

#include <string>
#include <utility>
#include <vector>

namespace flashcomm {

// Names and values, such as {"FLASHCOMM_BACKEND", "auto"}.
using Settings = std::vector<std::pair<std::string, std::string>>;

// Settings as they travel: a "name=value" line each. This is the first message of a group, and is how ranks of
// different releases find out that they are, so its size and form must never change.
struct Handshake {
  char lines[1024] = {};

  Handshake() = default;
  explicit Handshake(const Settings& settings);
};

// Describes the first setting to which two ranks give different values; empty if there is none.
std::string first_difference(const std::vector<Handshake>& of_ranks);

}  // namespace flashcomm
