#pragma once

#include <algorithm>
#include <cctype>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>

namespace flashcomm {

// The index of `text` among `words`, ignoring letter case and surrounding spaces.
inline size_t parse_word(std::string_view setting, std::string_view text, std::span<const char* const> words) {
  std::string_view word = text;
  while (!word.empty() && std::isspace(static_cast<unsigned char>(word.front()))) word.remove_prefix(1);
  while (!word.empty() && std::isspace(static_cast<unsigned char>(word.back()))) word.remove_suffix(1);
  const auto same_letter = [](unsigned char typed, unsigned char wanted) { return std::tolower(typed) == wanted; };
  for (size_t i = 0; i < words.size(); ++i) {
    if (std::ranges::equal(word, std::string_view(words[i]), same_letter)) return i;
  }
  std::string message = std::string(setting) + " is '" + std::string(text) + "', but must be one of";
  for (const char* known : words) message.append(known == words.front() ? " " : ", ").append(known);
  throw std::invalid_argument(message);
}

}  // namespace flashcomm
