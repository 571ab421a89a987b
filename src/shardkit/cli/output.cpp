#include "shardkit/cli/output.h"

#include <utf8/checked.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <iomanip>
#include <iostream>
#include <nlohmann/json.hpp>

#include "shardkit/base/fail.h"
#include "shardkit/format/tree.h"

namespace shardkit::cli {
namespace {

bool steers_a_terminal(uint32_t c) {
  return c < 0x20 || (c >= 0x7f && c < 0xa0) || c == 0x61c || c == 0x200e || c == 0x200f ||
         (c >= 0x2028 && c <= 0x202e) || (c >= 0x2066 && c <= 0x2069);
}

std::string hex_escape(std::string_view prefix, uint32_t number, int digits) {
  return concat(prefix, std::hex, std::setfill('0'), std::setw(digits), number);
}

size_t count_code_points(std::string_view valid) {
  return utf8::distance(valid.begin(), valid.end());
}

nlohmann::ordered_json to_json(const format::Value& value) {
  using Kind = format::Value::Kind;
  if (value.is(Kind::kNone)) return nullptr;
  if (value.is(Kind::kBool)) return value.as_bool();
  if (value.is(Kind::kInt)) return value.as_int();
  if (value.is(Kind::kFloat) && std::isfinite(value.as_float())) return value.as_float();
  if (value.has_items()) {
    auto items = nlohmann::ordered_json::array();
    for (const format::Value& item : value.items()) items.push_back(to_json(item));
    return items;
  }
  if (value.is(Kind::kDict)) {
    auto members = nlohmann::ordered_json::object();
    for (const auto& [key, member] : value.as_dict())
      members[format::child_path("", key)] = to_json(member);
    return members;
  }
  return value.is(Kind::kString) ? value.as_string() : to_string(value, 1000);
}

}  // namespace

std::string printable(std::string_view text) {
  std::string out;
  for (const auto* at = text.begin(); at != text.end();) {
    for (const auto* invalid = utf8::find_invalid(at, text.end()); at != invalid;) {
      const uint32_t c = utf8::next(at, invalid);
      if (steers_a_terminal(c)) {
        out += c < 0x80 ? hex_escape("\\x", c, 2) : hex_escape("\\u", c, 4);
      } else {
        utf8::append(c, std::back_inserter(out));
      }
    }
    if (at != text.end()) out += hex_escape("\\x", static_cast<uint8_t>(*at++), 2);
  }
  return out;
}

void print_line(std::string_view text) {
  std::cout << printable(text) << '\n';
}

void print_notice(std::string_view text) {
  std::cerr << concat("shardkit: ", printable(text), "\n");
}

void print_table(const std::vector<std::vector<std::string>>& rows) {
  // One very long name should not push every other row off the screen.
  constexpr size_t kMaxWidth = 72;
  std::vector<size_t> widths;
  for (const std::vector<std::string>& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (size_t i = 0; i + 1 < row.size(); ++i) {
      widths[i] = std::max(widths[i], std::min(count_code_points(printable(row[i])), kMaxWidth));
    }
  }
  for (const std::vector<std::string>& row : rows) {
    std::string line;
    for (size_t i = 0; i < row.size(); ++i) {
      const std::string cell = printable(row[i]);
      line += cell;
      if (i + 1 < row.size())
        line.append(2 + widths[i] - std::min(widths[i], count_code_points(cell)), ' ');
    }
    std::cout << line << '\n';
  }
}

void print_json(const format::Value& value) {
  std::cout << to_json(value).dump(-1, ' ', /*ensure_ascii=*/true,
                                   nlohmann::ordered_json::error_handler_t::replace)
            << '\n';
}

format::Value json_object(std::initializer_list<std::pair<const char*, format::Value>> members) {
  format::Dict object;
  for (const auto& [name, value] : members) object.set(name, value);
  return object;
}

std::string count_text(int64_t count, std::string_view noun) {
  return concat(count, " ", noun, count == 1 ? "" : "s");
}

}  // namespace shardkit::cli
