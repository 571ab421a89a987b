#include "shardkit/cli/output.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <iomanip>
#include <iostream>
#include <nlohmann/json.hpp>

#include "shardkit/base/fail.h"
#include "shardkit/format/json.h"
#include "shardkit/format/tree.h"

namespace shardkit::cli {
namespace {

struct CodePoint {
  uint32_t number = 0;
  size_t size = 1;
  bool valid = true;
};

CodePoint first_code_point(std::string_view text) {
  const auto lead = static_cast<uint8_t>(text.front());
  if (lead < 0x80) return {lead};
  const size_t size = std::countl_one(lead);
  if (size > text.size() || !format::is_utf8(text.substr(0, size))) return {lead, 1, false};
  uint32_t number = lead & (0x7f >> size);
  for (size_t i = 1; i < size; ++i) number = number << 6 | (text[i] & 0x3f);
  return {number, size};
}

bool steers_a_terminal(uint32_t c) {
  return c < 0x20 || (c >= 0x7f && c < 0xa0) || c == 0x61c || c == 0x200e || c == 0x200f ||
         (c >= 0x2028 && c <= 0x202e) || (c >= 0x2066 && c <= 0x2069);
}

std::string hex_escape(std::string_view prefix, uint32_t number, int digits) {
  return concat(prefix, std::hex, std::setfill('0'), std::setw(digits), number);
}

size_t count_code_points(std::string_view text) {
  return std::ranges::count_if(text, [](char c) { return (c & 0xc0) != 0x80; });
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
  while (!text.empty()) {
    const CodePoint point = first_code_point(text);
    if (point.valid && !steers_a_terminal(point.number)) {
      out += text.substr(0, point.size);
    } else {
      out +=
          point.size == 1 ? hex_escape("\\x", point.number, 2) : hex_escape("\\u", point.number, 4);
    }
    text.remove_prefix(point.size);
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

std::string size_text(int64_t bytes) {
  constexpr std::array<std::string_view, 7> kUnits{"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  int unit = 0;
  while (bytes >> (10 * unit) >= 1024) ++unit;
  const double size = std::ldexp(static_cast<double>(bytes), -10 * unit);
  return concat(std::fixed, std::setprecision(unit == 0 ? 0 : 1), size, " ", kUnits.at(unit));
}

std::string count_text(int64_t count, std::string_view noun) {
  return concat(count, " ", noun, count == 1 ? "" : "s");
}

}  // namespace shardkit::cli
