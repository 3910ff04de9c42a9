#include "common/words.h"

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <stdexcept>

namespace flashcomm {

std::string_view trim(std::string_view text) {
  for (size_t before = 0; before != text.size();) {
    before = text.size();
    for (const std::string_view litter : {" ", "\t", "\r", "\n", "\"", "'", "\xef\xbb\xbf", "\xc2\xa0"}) {
      if (text.starts_with(litter)) text.remove_prefix(litter.size());
      if (text.ends_with(litter)) text.remove_suffix(litter.size());
    }
  }
  return text;
}

std::string clean_word(std::string_view text) {
  std::string word(trim(text));
  std::ranges::transform(word, word.begin(), [](unsigned char letter) { return std::tolower(letter); });
  if (word == "1" || word == "true" || word == "yes") return "on";
  if (word == "0" || word == "false" || word == "no") return "off";
  return word;
}

size_t parse_word(std::string_view setting, std::string_view text, std::span<const char* const> words) {
  auto found = std::ranges::find(words, text);  // every op parses its keywords, which are nearly always clean
  if (found == words.end()) found = std::ranges::find(words, clean_word(text));
  if (found != words.end()) return found - words.begin();
  std::string message = std::string(setting) + " is '" + std::string(text) + "', but must be one of";
  for (const char* known : words) message.append(known == words.front() ? " " : ", ").append(known);
  throw std::invalid_argument(message);
}

std::string variable(const char* name, const char* fallback) {
  const char* text = std::getenv(name);
  return text == nullptr || trim(text).empty() ? fallback : text;
}

}  // namespace flashcomm
