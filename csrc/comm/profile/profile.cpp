#include "comm/profile/profile.h"

#include <sys/utsname.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <fstream>
#include <map>
#include <nlohmann/json.hpp>

#include "common/host.h"
#include "common/settings.h"

namespace flashcomm {
namespace {

constexpr int64_t kProfileFormat = 1;
constexpr size_t kMaxProfileBytes = size_t{1} << 20;
constexpr std::array kTunedOps = {"mm_all_reduce", "mm_reduce_scatter", "all_gather_mm"};
constexpr std::array kTunedTypes = {"float32", "bfloat16", "float16", "int8"};

using Json = nlohmann::json;

// Windows tools save JSON as UTF-16, with a byte order mark.
Json parse_json(const std::string& bytes) {
  if (!bytes.starts_with("\xfe\xff") && !bytes.starts_with("\xff\xfe")) return Json::parse(trim(bytes));
  std::u16string units(bytes.size() / 2, u'\0');
  std::memcpy(units.data(), bytes.data(), 2 * units.size());
  if (units.front() != u'\ufeff')
    std::ranges::transform(units, units.begin(), [](char16_t unit) { return std::rotl<uint16_t>(unit, 8); });
  return Json::parse(units);
}

std::string read_file(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  std::string bytes(kMaxProfileBytes + 1, '\0');
  file.read(bytes.data(), std::ssize(bytes));
  if (!file && !file.eof()) throw std::invalid_argument(std::strerror(errno));
  if (!file.eof()) throw std::invalid_argument("it is larger than 1 MiB");
  bytes.resize(file.gcount());
  return bytes;
}

const Json& member(const Json& object, const std::string& name, bool (Json::*is_right)() const, const char* kind) {
  if (!object.contains(name)) throw std::invalid_argument(in_quotes(name) + " is missing");
  const Json& found = object.at(name);
  if ((found.*is_right)()) return found;
  const std::string shown = found.is_string() ? in_quotes(found.get<std::string>()) : found.type_name();
  throw std::invalid_argument(in_quotes(name) + " is " + shown + ", not " + kind);
}

int64_t number_in(const Json& object, const std::string& name, int64_t min = 0, int64_t max = int64_t{1} << 62) {
  return parse_integer(in_quotes(name), member(object, name, &Json::is_number, "a number").dump(), min, max);
}

std::string text_in(const Json& object, const std::string& name) {
  return member(object, name, &Json::is_string, "text").get<std::string>();
}

int64_t threshold_in(const Json& object, const std::string& name) {
  return object.contains(name) && object.at(name).is_null() ? Thresholds::kNever : number_in(object, name);
}

TunedRoute route_of(const Json& entry) {
  TunedRoute route{.op = parse_op(kTunedOps.at(parse_choice("'op'", text_in(entry, "op"), kTunedOps)))};
  std::string_view(kTunedTypes.at(parse_choice("'dtype'", text_in(entry, "dtype"), kTunedTypes)))
      .copy(route.dtype, sizeof route.dtype - 1);
  route.k = number_in(entry, "k");
  route.n = number_in(entry, "n");
  route.tokens = number_in(entry, "tokens");
  route.fused = member(entry, "fused", &Json::is_boolean, "true or false").get<bool>();
  route.comm_mode = parse_comm_mode(text_in(entry, "comm_mode"));
  route.chunks = static_cast<int32_t>(number_in(entry, "chunks", 0, 1024));
  if (entry.contains("wire")) route.wire = parse_wire(text_in(entry, "wire"));
  return route;
}

Profile profile_of(const Json& json) {
  std::string hardware = text_in(json, "hardware");
  hardware = std::string(trim(hardware));
  for (size_t at = 0; (at = hardware.find("\xc2\xa0")) != std::string::npos;) hardware.replace(at, 2, " ");
  Profile profile{{hardware, normalize(text_in(json, "backend")), number_in(json, "group_size", 1)}, {}};
  profile.tuning.fc1_min_tokens = threshold_in(json, "fc1_min_tokens");
  if (json.contains("overlap_min_tokens")) profile.tuning.overlap_min_tokens = threshold_in(json, "overlap_min_tokens");
  for (const Json& entry : member(json, "routes", &Json::is_array, "a list"))
    profile.tuning.routes.push_back(route_of(entry));
  return profile;
}

std::string describe(const ProfileKey& key) {
  return std::to_string(key.group_size) + " ranks of " + key.hardware + " on " + key.backend;
}

}  // namespace

std::string cpu_name() {
  std::map<std::string, std::string, std::less<>> info{{"model name", "CPU"}};
  std::ifstream file("/proc/cpuinfo");
  for (std::string line; std::getline(file, line);) {
    const size_t colon = line.find(':');
    if (colon != std::string::npos) info[std::string(trim(line.substr(0, colon)))] = trim(line.substr(colon + 1));
  }
  utsname system{};
  uname(&system);
  std::string name = info["model name"] + " (" + system.machine;
  for (const char* key : {"cpu family", "model", "CPU implementer", "CPU part"}) {
    if (info.contains(key)) name.append(", ").append(key).append(" ").append(info[key]);
  }
  return name + ")";
}

std::filesystem::path default_profile_path(const ProfileKey& key) {
  std::string name;
  for (const unsigned char letter : key.hardware + "-") {
    if (std::isalnum(letter) != 0) {
      name += static_cast<char>(std::tolower(letter));
    } else if (!name.empty() && name.back() != '-') {
      name += '-';
    }
  }
  const std::filesystem::path folder = env_text("XDG_CONFIG_HOME", (env_text("HOME", "") + "/.config").c_str());
  return folder / "flashcomm" / (name + key.backend + "-" + std::to_string(key.group_size) + ".json");
}

std::optional<std::filesystem::path> profile_path(const ProfileKey& key) {
  const std::string named(trim(env_text("FLASHCOMM_PROFILE", "auto"))), word = normalize(named);
  if (word == "off" || word == "none") return std::nullopt;
  if (word == "auto" || word == "on") return default_profile_path(key);
  return named.starts_with("~/") ? env_text("HOME", "").append(named, 1) : named;
}

Profile read_profile(const std::filesystem::path& path) {
  const std::string bytes = read_file(path);
  int64_t format = 0;
  try {
    const Json json = parse_json(bytes);
    format = number_in(json, "format", 1);
    if (format <= kProfileFormat) return profile_of(json);
  } catch (const Json::parse_error& error) {  // its message quotes the file, which need not be text
    throw std::invalid_argument("it is damaged: it stops being JSON at byte " + std::to_string(error.byte));
  } catch (const std::exception& error) {
    throw std::invalid_argument(std::string("it is damaged: ") + error.what());
  }
  throw std::invalid_argument("its format is " + std::to_string(format) + ", and this flashcomm reads only up to " +
                              std::to_string(kProfileFormat) + "; upgrade it");
}

std::optional<Profile> load_profile(const ProfileKey& key) {
  const auto path = profile_path(key);
  std::error_code unreadable;
  if (!path || (*path == default_profile_path(key) && !exists(*path, unreadable))) return std::nullopt;
  try {
    Profile profile = read_profile(*path);
    if (profile.key == key) return profile;
    throw std::invalid_argument("it was made for " + describe(profile.key) + ", not " + describe(key));
  } catch (const std::invalid_argument& error) {
    host().warn("ignoring the profile '" + path->string() + "', so the defaults apply: " + error.what());
    return std::nullopt;
  }
}

}  // namespace flashcomm
