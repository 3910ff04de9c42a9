// Enough of JSON to read a profile: neither torch nor the standard library has a parser.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace flashcomm {

struct Json {
  enum class Kind { kNull, kBool, kNumber, kString, kArray, kObject };

  Kind kind = Kind::kNull;
  std::string text = {};         // a string's value, or a number or word as it was written
  std::vector<Json> items = {};  // of an array or an object
  std::string key = {};          // of a member of an object

  // The last member of that name; null if there is none.
  const Json* find(std::string_view name) const;

  // Takes UTF-8. Throws std::invalid_argument, which says where the text stops being JSON.
  static Json parse(std::string_view text);
};

}  // namespace flashcomm
