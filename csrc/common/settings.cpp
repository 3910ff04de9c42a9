#include "common/settings.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cstdlib>
#include <stdexcept>

namespace flashcomm {
namespace {

[[noreturn]] void refuse_setting(std::string_view setting, std::string_view text, const std::string& expected) {
  throw std::invalid_argument(std::string(setting) + " is " + in_quotes(text) + ", but must be " + expected);
}

}  // namespace

std::string in_quotes(std::string_view text) {
  size_t end = 80;
  while (end < text.size() && (text[end] & 0xc0) == 0x80) ++end;  // to the end of a character of UTF-8
  return std::string(1, '\'').append(text.substr(0, end)).append(1, '\'');
}

std::string_view trim(std::string_view text) {
  for (size_t before = 0; before != text.size();) {
    before = text.size();
    for (const std::string_view padding : {" ", "\t", "\r", "\n", "\"", "'", "\xef\xbb\xbf", "\xc2\xa0"}) {
      if (text.starts_with(padding)) text.remove_prefix(padding.size());
      if (text.ends_with(padding)) text.remove_suffix(padding.size());
    }
  }
  return text;
}

std::string normalize(std::string_view text) {
  std::string word(trim(text));
  std::ranges::transform(word, word.begin(), [](unsigned char letter) { return std::tolower(letter); });
  if (word == "1" || word == "true" || word == "yes") return "on";
  if (word == "0" || word == "false" || word == "no") return "off";
  return word;
}

size_t parse_choice(std::string_view setting, std::string_view text, std::span<const char* const> choices) {
  auto found = std::ranges::find(choices, text);  // every op parses its keywords, which are nearly always exact
  if (found == choices.end()) found = std::ranges::find(choices, normalize(text));
  if (found != choices.end()) return found - choices.begin();
  std::string expected = "one of";
  for (const char* choice : choices) expected.append(choice == choices.front() ? " " : ", ").append(choice);
  refuse_setting(setting, text, expected);
}

int64_t parse_integer(std::string_view setting, std::string_view text, int64_t min, int64_t max) {
  const std::string_view digits = trim(text);
  int64_t value = 0;
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), value);
  if (error == std::errc() && end == digits.data() + digits.size() && value >= min && value <= max) return value;
  refuse_setting(setting, text, "a whole number from " + std::to_string(min) + " to " + std::to_string(max));
}

std::string env_text(const char* name, const char* fallback) {
  const char* text = std::getenv(name);
  return text == nullptr || trim(text).empty() ? fallback : text;
}

}  // namespace flashcomm
