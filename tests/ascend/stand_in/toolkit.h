// Which chip and toolkit the stand-in plays, and how its functions fail.
#pragma once

#include <cstdint>
#include <functional>
#include <stdexcept>
#include <string>

#ifndef CANN_API
#define CANN_API extern "C" __attribute__((visibility("default")))
#endif

// A function that ignores its arguments and succeeds.
#define ACCEPTED(name)     \
  CANN_API Status name() { \
    return kSuccess;       \
  }

namespace stand_in {

using Status = int;
constexpr Status kSuccess = 0;
constexpr Status kHcclBadParameter = 1;
constexpr Status kNoDeviceSet = 107002;
constexpr Status kStreamIsCaptured = 107027;
constexpr Status kBadParameter = 161002;

enum class Chip { kA2, kA3, kA5, kOther };

Chip chip();
const char* soc_name();
bool toolkit_at_least(int major, int minor);

// The environment variable's value, or `fallback` if it is unset.
const char* setting(const char* name, const char* fallback);

// A call that CANN would not accept.
struct Refusal : std::runtime_error {
  using std::runtime_error::runtime_error;
};

inline void require(bool holds, const std::string& rule) {
  if (!holds) throw Refusal(rule);
}

// Runs the body of a C function. A refusal becomes `failure`, with its text left for aclGetRecentErrMsg.
Status guarded(const char* entry, Status failure, const std::function<void()>& body);

[[noreturn]] void unimplemented(const std::string& what);

}  // namespace stand_in
