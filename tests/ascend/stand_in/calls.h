// The record of calls that tests/ascend/cann.py reads.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace stand_in {

// Both "[2, 3]" for people and a JSON array.
std::string to_string(const std::vector<int64_t>& numbers);

// What is recorded of a call besides its entry point: members of a JSON object.
class Details {
 public:
  Details& text(const char* key, const std::optional<std::string>& value);
  Details& number(const char* key, int64_t value) { return add(key, std::to_string(value)); }
  Details& numbers(const char* key, const std::vector<int64_t>& value) { return add(key, to_string(value)); }
  Details& flag(const char* key, bool value) { return add(key, value ? "true" : "false"); }
  const std::string& json() const { return json_; }

 private:
  Details& add(const char* key, const std::string& value);

  std::string json_;
};

void record(const char* entry, const Details& details = {});

}  // namespace stand_in
