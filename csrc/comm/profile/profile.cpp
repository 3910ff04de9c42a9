#include "comm/profile/profile.h"

#include <iconv.h>
#include <sys/utsname.h>

#include <algorithm>
#include <cstring>
#include <fstream>
#include <map>
#include <memory>

#include "comm/profile/json.h"
#include "common/host.h"
#include "common/settings.h"

namespace flashcomm {
namespace {

constexpr int64_t kProfileFormat = 1;
constexpr size_t kMaxProfileBytes = size_t{1} << 20;
constexpr std::array kTunedOps = {"mm_all_reduce", "mm_reduce_scatter", "all_gather_mm"};
constexpr std::array kTunedTypes = {"float32", "bfloat16", "float16", "int8"};

// Windows tools save JSON as UTF-16, with a byte order mark.
std::string as_utf8(std::string bytes) {
  if (!bytes.starts_with("\xff\xfe") && !bytes.starts_with("\xfe\xff")) return std::string(trim(bytes));
  const std::unique_ptr<void, int (*)(iconv_t)> converter(iconv_open("UTF-8", "UTF-16"), iconv_close);
  std::string text(2 * bytes.size(), '\0');
  char *from = bytes.data(), *to = text.data();
  size_t unread = bytes.size(), room = text.size();
  iconv(converter.get(), &from, &unread, &to, &room);  // what it cannot convert leaves the JSON cut short
  return text.substr(0, text.size() - room);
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

std::string in_quotes(std::string_view text) {
  return std::string(1, '\'').append(text).append(1, '\'');
}

const Json& member(const Json& object, const std::string& name, Json::Kind kind) {
  constexpr std::array kKinds = {"null", "true or false", "a number", "text", "a list", "an object"};
  const Json* found = object.find(name);
  if (found == nullptr) throw std::invalid_argument(in_quotes(name) + " is missing");
  if (found->kind == kind) return *found;
  throw std::invalid_argument(in_quotes(name) + " is " + in_quotes(found->text.substr(0, 40)) + ", not " +
                              kKinds.at(static_cast<size_t>(kind)));
}

int64_t number_in(const Json& object, const std::string& name, int64_t min = 0, int64_t max = int64_t{1} << 62) {
  return parse_integer(in_quotes(name), member(object, name, Json::Kind::kNumber).text, min, max).value_or(0);
}

const std::string& text_in(const Json& object, const std::string& name) {
  return member(object, name, Json::Kind::kString).text;
}

int64_t threshold_in(const Json& object, const std::string& name) {
  const Json* found = object.find(name);
  return found != nullptr && found->kind == Json::Kind::kNull ? Thresholds::kNever : number_in(object, name);
}

TunedRoute route_of(const Json& entry) {
  TunedRoute route{.op = parse_op(kTunedOps.at(parse_choice("'op'", text_in(entry, "op"), kTunedOps)))};
  std::string_view(kTunedTypes.at(parse_choice("'dtype'", text_in(entry, "dtype"), kTunedTypes)))
      .copy(route.dtype, sizeof route.dtype - 1);
  route.k = number_in(entry, "k");
  route.n = number_in(entry, "n");
  route.tokens = number_in(entry, "tokens");
  route.fused = member(entry, "fused", Json::Kind::kBool).text == "true";
  route.comm_mode = parse_comm_mode(text_in(entry, "comm_mode"));
  route.chunks = static_cast<int32_t>(number_in(entry, "chunks", 0, 1024));
  if (entry.find("wire") != nullptr) route.wire = parse_wire(text_in(entry, "wire"));
  return route;
}

Profile profile_of(const Json& json) {
  std::string hardware(trim(text_in(json, "hardware")));
  for (size_t at = 0; (at = hardware.find("\xc2\xa0")) != std::string::npos;) hardware.replace(at, 2, " ");
  Profile profile{{hardware, normalize(text_in(json, "backend")), number_in(json, "group_size", 1)}, {}};
  profile.tuning.fc1_min_tokens = threshold_in(json, "fc1_min_tokens");
  if (json.find("overlap_min_tokens") != nullptr)
    profile.tuning.overlap_min_tokens = threshold_in(json, "overlap_min_tokens");
  for (const Json& entry : member(json, "routes", Json::Kind::kArray).items)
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
  const std::string text = as_utf8(read_file(path));
  int64_t format = 0;
  try {
    const Json json = Json::parse(text);
    format = number_in(json, "format", 1);
    if (format <= kProfileFormat) return profile_of(json);
  } catch (const std::invalid_argument& error) {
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
