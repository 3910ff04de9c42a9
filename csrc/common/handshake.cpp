#include "common/handshake.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <sstream>

namespace flashcomm {

Handshake::Handshake(const Settings& settings) {
  constexpr size_t kMaxValueLength = 48;
  std::string text;
  for (const auto& [name, value] : settings) {
    std::string shown = value.substr(0, kMaxValueLength);
    std::ranges::replace_if(shown, [](unsigned char letter) { return letter < ' ' || letter > '~'; }, '?');
    text.append(name).append("=").append(shown).append("\n");
  }
  text.copy(lines, sizeof lines - 1);
}

std::string first_difference(const std::vector<Handshake>& of_ranks) {
  // A rank may lack a setting: only those that run Python have a Config.
  std::map<std::string, std::pair<size_t, std::string>> first_seen;
  for (size_t rank = 0; rank < of_ranks.size(); ++rank) {
    const char* text = of_ranks[rank].lines;
    std::istringstream lines(std::string(text, strnlen(text, sizeof Handshake::lines)));
    for (std::string name, value; std::getline(lines, name, '=') && std::getline(lines, value);) {
      const auto& [first_rank, first_value] = first_seen.try_emplace(name, rank, value).first->second;
      if (value == first_value) continue;
      std::ostringstream out;
      out << name << " is '" << first_value << "' on rank " << first_rank << " but '" << value << "' on rank " << rank;
      return out.str();
    }
  }
  return {};
}

}  // namespace flashcomm
