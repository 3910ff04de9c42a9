// Settings as people type them.
#pragma once

#include <span>
#include <string>
#include <string_view>

namespace flashcomm {

// Without surrounding spaces, quotes or byte order marks.
std::string_view trim(std::string_view text);

// Trimmed and in lower case; "1", "true" and "yes" are "on", and so on.
std::string clean_word(std::string_view text);

// The index of the clean `text` among `words`. Otherwise throws std::invalid_argument, which names `setting`.
size_t parse_word(std::string_view setting, std::string_view text, std::span<const char* const> words);

// An environment variable as it was typed, or `fallback` if it is unset or blank.
std::string variable(const char* name, const char* fallback);

}  // namespace flashcomm
