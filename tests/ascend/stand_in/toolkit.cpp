#include "toolkit.h"

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <string_view>
#include <utility>

namespace stand_in {
namespace {

constexpr size_t kVersionBytes = 128;
constexpr int kDriverPackage = 7;

std::mutex error_mutex;
std::string recent_error;

const char* toolkit_version() {
  return setting("STAND_IN_CANN", "9.1.0");
}

}  // namespace

const char* setting(const char* name, const char* fallback) {
  const char* value = std::getenv(name);
  return value && *value ? value : fallback;
}

const char* soc_name() {
  return setting("STAND_IN_SOC", "Ascend910B3");
}

Chip chip() {
  const std::string_view name = soc_name();
  // Ascend910B without a number is a first-generation chip.
  if (name.starts_with("Ascend910B") && name != "Ascend910B") return Chip::kA2;
  if (name.starts_with("Ascend910_93")) return Chip::kA3;
  if (name.starts_with("Ascend950")) return Chip::kA5;
  return Chip::kOther;
}

bool toolkit_at_least(int major, int minor) {
  char* rest = nullptr;
  const long found_major = std::strtol(toolkit_version(), &rest, 10);
  const long found_minor = *rest ? std::strtol(rest + 1, nullptr, 10) : 0;
  return found_major != major ? found_major > major : found_minor >= minor;
}

Status guarded(const char* entry, Status failure, const std::function<void()>& body) {
  try {
    body();
    return kSuccess;
  } catch (const Refusal& refusal) {
    const std::lock_guard lock(error_mutex);
    recent_error = std::string("CANN stand-in: ") + entry + " refused on " + soc_name() + ": " + refusal.what();
    return failure;
  }
}

void unimplemented(const std::string& what) {
  std::fprintf(stderr, "CANN stand-in: %s is not implemented; add it in tests/ascend/stand_in\n", what.c_str());
  std::abort();
}

CANN_API const char* aclGetRecentErrMsg() {
  thread_local std::string taken;
  const std::lock_guard lock(error_mutex);
  taken = std::exchange(recent_error, {});
  return taken.c_str();
}

CANN_API const char* aclrtGetSocName() {
  return soc_name();
}

// The argument is a struct, whose first member is the whole version as text.
CANN_API Status aclsysGetCANNVersion(int package, char* version) {
  std::snprintf(version, kVersionBytes, "%s", package == kDriverPackage ? "25.0.0" : toolkit_version());
  return kSuccess;
}

CANN_API Status aclsysGetVersionStr(const char* /*package*/, char* version) {
  std::snprintf(version, kVersionBytes, "%s", toolkit_version());
  return kSuccess;
}

}  // namespace stand_in
