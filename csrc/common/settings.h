// The parser of settings, which reads them as people type them. Python calls it too.
//
// A value that cannot be read throws std::invalid_argument, which names the setting.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace flashcomm {

inline constexpr std::array kAutoOnOff = {"auto", "on", "off"};

// For an error: the start of `text`, between quotes.
std::string in_quotes(std::string_view text);

// Without surrounding spaces, quotes or byte order marks.
std::string_view trim(std::string_view text);

// Trimmed and in lower case. "1", "true" and "yes" become "on", and
// "0", "false" and "no" become "off".
std::string normalize(std::string_view text);

// The index of the normalized `text` among `choices`.
size_t parse_choice(std::string_view setting, std::string_view text, std::span<const char* const> choices);

// A whole number from `min` to `max`.
int64_t parse_integer(std::string_view setting, std::string_view text, int64_t min, int64_t max);

// An environment variable as it was typed, or `fallback` if it is unset or blank.
std::string env_text(const char* name, const char* fallback);

// The index of an environment variable among `choices`, of which the first is the default.
inline size_t env_choice(const char* name, std::span<const char* const> choices) {
  return parse_choice(name, env_text(name, choices.front()), choices);
}

// Nothing if the variable is unset or "none".
inline std::optional<int64_t> env_integer(const char* name, int64_t min, int64_t max) {
  const std::string text = env_text(name, "none");
  return normalize(text) == "none" ? std::nullopt : std::optional(parse_integer(name, text, min, max));
}

}  // namespace flashcomm
