#include "shardkit/format/json.h"

#include <utf8/core.h>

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
  return utf8::is_valid(text.begin(), text.end());
}

}  // namespace shardkit::format
