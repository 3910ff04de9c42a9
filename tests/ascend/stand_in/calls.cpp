#include "calls.h"

#include <deque>
#include <mutex>

#include "toolkit.h"

namespace stand_in {
namespace {

constexpr size_t kMostCalls = 100'000;

std::mutex calls_mutex;
bool recording = false;
std::deque<std::string> calls;

std::string quoted(const std::string& text) {
  std::string json = "\"";
  for (const char c : text) {
    if (c == '"' || c == '\\') json += '\\';
    json += c;
  }
  return json + '"';
}

}  // namespace

std::string to_string(const std::vector<int64_t>& numbers) {
  std::string text;
  for (const int64_t number : numbers) text += (text.empty() ? "" : ", ") + std::to_string(number);
  return "[" + text + "]";
}

Details& Details::text(const char* key, const std::optional<std::string>& value) {
  return add(key, value ? quoted(*value) : "null");
}

Details& Details::add(const char* key, const std::string& value) {
  json_ += ", " + quoted(key) + ": " + value;
  return *this;
}

void record(const char* entry, const Details& details) {
  const std::lock_guard lock(calls_mutex);
  if (!recording) return;
  if (calls.size() == kMostCalls) calls.pop_front();
  calls.push_back("{\"entry\": " + quoted(entry) + details.json() + "}\n");
}

// One JSON object a line. The text is valid until this thread's next call.
CANN_API const char* standInTakeCalls() {
  thread_local std::string lines;
  const std::lock_guard lock(calls_mutex);
  recording = true;
  lines.clear();
  for (const std::string& call : calls) lines += call;
  calls.clear();
  return lines.c_str();
}

}  // namespace stand_in
