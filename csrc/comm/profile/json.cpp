#include "comm/profile/json.h"

#include <algorithm>
#include <charconv>
#include <stdexcept>

namespace flashcomm {
namespace {

class JsonParser {
 public:
  explicit JsonParser(std::string_view text) : text_(text) {}

  Json document() {
    Json json = value(0);
    skip_space();
    if (at_ != text_.size()) expected("the end");
    return json;
  }

 private:
  static constexpr int kMaxDepth = 32;

  [[noreturn]] void expected(const std::string& what) const {
    const auto line = 1 + std::ranges::count(text_.substr(0, at_), '\n');
    throw std::invalid_argument("expected " + what + " on line " + std::to_string(line));
  }

  void skip_space() { at_ = std::min(text_.find_first_not_of(" \t\r\n", at_), text_.size()); }

  bool take(char mark) {
    skip_space();
    if (at_ == text_.size() || text_[at_] != mark) return false;
    ++at_;
    return true;
  }

  void require(char mark) {
    if (!take(mark)) expected({'\'', mark, '\''});
  }

  Json value(int depth) {
    if (depth > kMaxDepth) expected("less nesting");
    if (take('"')) return {Json::Kind::kString, rest_of_string()};
    if (take('[')) return members(Json::Kind::kArray, ']', depth);
    if (take('{')) return members(Json::Kind::kObject, '}', depth);
    const std::string word(text_.substr(at_, text_.find_first_of(",]} \t\r\n", at_) - at_));
    const bool is_number = !word.empty() && word.find_first_not_of("0123456789+-.eE") == std::string::npos;
    if (!is_number && word != "true" && word != "false" && word != "null") expected("a value");
    at_ += word.size();
    return {is_number ? Json::Kind::kNumber : word == "null" ? Json::Kind::kNull : Json::Kind::kBool, word};
  }

  Json members(Json::Kind kind, char end, int depth) {
    Json json{kind};
    while (!take(end)) {
      if (!json.items.empty()) require(',');
      std::string key;
      if (kind == Json::Kind::kObject) {
        require('"');
        key = rest_of_string();
        require(':');
      }
      json.items.emplace_back(value(depth + 1)).key = std::move(key);
    }
    return json;
  }

  std::string rest_of_string() {
    constexpr std::string_view kEscapes = "\"\\/bfnrt", kMeanings = "\"\\/\b\f\n\r\t";
    std::string string;
    while (at_ + 1 < text_.size() && text_[at_] != '"') {
      if (text_[at_] != '\\') {
        string += text_[at_++];
      } else if (const size_t escape = kEscapes.find(text_[at_ + 1]); escape != std::string_view::npos) {
        string += kMeanings[escape];
        at_ += 2;
      } else {
        string += code_unit();
      }
    }
    require('"');
    return string;
  }

  // A \u escape, as UTF-8.
  std::string code_unit() {
    const std::string_view digits = text_.substr(at_ + 2, 4);
    unsigned code = 0;
    const char* end = std::from_chars(digits.data(), digits.data() + digits.size(), code, 16).ptr;
    if (text_[at_ + 1] != 'u' || end - digits.data() != 4) expected("an escape");
    at_ += 6;
    const auto byte = [code](unsigned mark, int shift) { return static_cast<char>(mark | (code >> shift & 0x3f)); };
    if (code < 0x80) return {static_cast<char>(code)};
    if (code < 0x800) return {byte(0xc0, 6), byte(0x80, 0)};
    return {byte(0xe0, 12), byte(0x80, 6), byte(0x80, 0)};
  }

  std::string_view text_;
  size_t at_ = 0;
};

}  // namespace

const Json* Json::find(std::string_view name) const {
  const auto member = std::find_if(items.rbegin(), items.rend(), [&](const Json& item) { return item.key == name; });
  return kind == Kind::kObject && member != items.rend() ? &*member : nullptr;
}

Json Json::parse(std::string_view text) {
  return JsonParser(text).document();
}

}  // namespace flashcomm
