// Reads as much of JSON as a safetensors header has: objects, strings, and arrays of whole numbers.
#pragma once

#include <charconv>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace ss {

class JsonReader {
 public:
  struct Malformed : std::runtime_error {
    using std::runtime_error::runtime_error;
  };

  explicit JsonReader(std::string_view text) : rest_(text) {}

  // Moves past `token` if that comes next.
  bool take(std::string_view token) {
    skip_spaces();
    if (rest_.substr(0, token.size()) != token) return false;
    rest_.remove_prefix(token.size());
    return true;
  }

  // Calls `member(key)` for each member, which must read its value.
  template <typename Member>
  void object(Member&& member) {
    expect("{");
    if (take("}")) return;
    do {
      const std::string key = string();
      expect(":");
      member(key);
    } while (take(","));
    expect("}");
  }

  // An array of numbers that are whole and not negative.
  std::vector<int64_t> counts() {
    std::vector<int64_t> numbers;
    expect("[");
    if (take("]")) return numbers;
    do {
      skip_spaces();
      numbers.push_back(number(rest_.size(), 10));
    } while (take(","));
    expect("]");
    return numbers;
  }

  std::string string() {
    constexpr std::string_view kEscapes = "\"\\/bfnrt", kMeanings = "\"\\/\b\f\n\r\t";
    std::string text;
    expect("\"");
    for (char letter; (letter = next()) != '"';) {
      if (letter != '\\') {
        text += letter;
      } else if (const size_t which = kEscapes.find(letter = next()); which != kEscapes.npos) {
        text += kMeanings[which];
      } else if (letter == 'u') {
        append_utf8(text, number(4, 16));
      } else {
        throw Malformed("its header has a string with an unknown escape");
      }
    }
    return text;
  }

 private:
  static void append_utf8(std::string& text, int64_t code) {
    const int following = (code >= 0x80) + (code >= 0x800);
    text += static_cast<char>((following == 0 ? 0 : following == 1 ? 0xC0 : 0xE0) | code >> 6 * following);
    for (int i = following - 1; i >= 0; i--) text += static_cast<char>(0x80 | (code >> 6 * i & 0x3F));
  }

  void skip_spaces() { rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\n\r"), rest_.size())); }

  void expect(std::string_view token) {
    if (!take(token)) throw Malformed("its header lacks a `" + std::string(token) + "`");
  }

  char next() {
    if (rest_.empty()) throw Malformed("its header ends inside a string");
    const char letter = rest_.front();
    rest_.remove_prefix(1);
    return letter;
  }

  int64_t number(size_t most_digits, int base) {
    int64_t value;
    const auto [end, error] =
        std::from_chars(rest_.data(), rest_.data() + std::min(most_digits, rest_.size()), value, base);
    if (error != std::errc() || value < 0) throw Malformed("its header has a number that is no size");
    rest_.remove_prefix(end - rest_.data());
    return value;
  }

  std::string_view rest_;
};

}  // namespace ss
