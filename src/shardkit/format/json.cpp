#include "shardkit/format/json.h"

#include <array>
#include <bit>
#include <charconv>
#include <nlohmann/json.hpp>

#include "shardkit/base/checksum.h"
#include "shardkit/base/fail.h"

namespace shardkit::format {
namespace {

/// Receives nlohmann's SAX events, so that limits apply before anything large or deep is built.
class JsonTreeBuilder {
 public:
  explicit JsonTreeBuilder(const JsonLimits& limits) : limits_(limits) {}

  bool null() { return add({}); }
  bool boolean(bool flag) { return add(flag); }
  bool number_integer(int64_t number) { return add(number); }
  bool number_unsigned(uint64_t number) {
    if (number > INT64_MAX) return add(Value::integer_from_hex(to_hex(number)));
    return add(static_cast<int64_t>(number));
  }
  bool number_float(double number, const std::string& /*text*/) { return add(number); }
  bool string(const std::string& text) { return add(text); }
  static bool binary(const nlohmann::json::binary_t& /*bytes*/) { return false; }
  bool key(const std::string& text) { return add(text); }

  bool start_array(size_t /*size*/) { return start(); }
  bool start_object(size_t /*size*/) { return start(); }

  bool end_array() {
    const auto first = pending_.begin() + starts_.back();
    List items(std::make_move_iterator(first), std::make_move_iterator(pending_.end()));
    return end(Value::list(std::move(items)));
  }

  bool end_object() {
    Dict entries;
    for (auto key = pending_.begin() + starts_.back(); key != pending_.end(); key += 2) {
      if (entries.find(*key) != nullptr) fail("the JSON key ", to_string(*key), " is repeated");
      entries.set(std::move(key[0]), std::move(key[1]));
    }
    return end(std::move(entries));
  }

  static bool parse_error(size_t position, const std::string& /*token*/,
                          const nlohmann::json::exception& /*error*/) {
    fail("the JSON is malformed at byte ", position);
  }

  Value take() { return std::move(pending_.at(0)); }

 private:
  bool add(Value value) {
    if (++count_ > limits_.max_values) {
      fail("the JSON holds more than the limit of ", limits_.max_values, " values");
    }
    pending_.push_back(std::move(value));
    return true;
  }

  bool start() {
    if (std::ssize(starts_) >= limits_.max_depth) {
      fail("the JSON is nested deeper than the limit of ", limits_.max_depth);
    }
    starts_.push_back(std::ssize(pending_));
    return true;
  }

  bool end(Value container) {
    pending_.erase(pending_.begin() + starts_.back(), pending_.end());
    starts_.pop_back();
    return add(std::move(container));
  }

  JsonLimits limits_;
  int64_t count_ = 0;
  List pending_;                   ///< The members of every container that is still open.
  std::vector<ptrdiff_t> starts_;  ///< Where each one's members begin.
};

/// The length of the well-formed sequence of two to four bytes that begins `text`, or 0.
size_t multibyte_length(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text[0]);
  const auto length = static_cast<size_t>(std::countl_one(lead));
  if (length < 2 || length > 4 || length > text.size()) return 0;
  uint32_t code = lead & (0x7fU >> length);
  for (size_t i = 1; i < length; ++i) {
    const auto byte = static_cast<unsigned char>(text[i]);
    if ((byte & 0xc0) != 0x80) return 0;
    code = (code << 6) | (byte & 0x3fU);
  }
  constexpr std::array<uint32_t, 5> kSmallest{0, 0, 0x80, 0x800, 0x10000};
  const bool surrogate = code >= 0xd800 && code <= 0xdfff;
  return code < kSmallest[length] || code > 0x10ffff || surrogate ? 0 : length;
}

}  // namespace

Value parse_json(std::string_view text, const JsonLimits& limits) {
  // nlohmann would take a NUL for the end of the text and ignore the rest.
  if (const size_t nul = text.find('\0'); nul != std::string_view::npos) {
    fail("the JSON is malformed at byte ", nul + 1);
  }
  JsonTreeBuilder builder(limits);
  nlohmann::json::sax_parse(text, &builder);
  return builder.take();
}

bool is_utf8(std::string_view text) {
  for (size_t at = 0; at < text.size();) {
    const bool ascii = static_cast<unsigned char>(text[at]) < 0x80;
    const size_t length = ascii ? 1 : multibyte_length(text.substr(at));
    if (length == 0) return false;
    at += length;
  }
  return true;
}

void append_json_string(std::string& out, std::string_view text) {
  out += '"';
  for (const char c : text) {
    if (static_cast<unsigned char>(c) < 0x20) {
      out.append("\\u").append(to_hex(static_cast<unsigned char>(c)), 12);
      continue;
    }
    if (c == '"' || c == '\\') out += '\\';
    out += c;
  }
  out += '"';
}

void append_json_int(std::string& out, int64_t number) {
  std::array<char, 20> digits{};
  out.append(digits.data(), std::to_chars(digits.begin(), digits.end(), number).ptr);
}

void append_json_ints(std::string& out, std::span<const int64_t> numbers) {
  out += '[';
  for (size_t i = 0; i < numbers.size(); ++i) {
    if (i > 0) out += ',';
    append_json_int(out, numbers[i]);
  }
  out += ']';
}

}  // namespace shardkit::format
