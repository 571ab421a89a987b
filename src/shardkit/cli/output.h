#pragma once

// All that the checkpoint commands print passes through here, since any name may come from a file
// that someone else made.

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "shardkit/format/value.h"

namespace shardkit::cli {

/// `text` with escapes for all that could steer a terminal or disguise a name: control characters,
/// direction marks and invalid UTF-8.
std::string printable(std::string_view text);

/// One line on standard output.
void print_line(std::string_view text);
/// "shardkit: TEXT" on standard error.
void print_notice(std::string_view text);

/// Rows in aligned columns. A row's last cell may be of any length without widening its column.
void print_table(const std::vector<std::vector<std::string>>& rows);

/// One line of ASCII JSON. What JSON has no form for, such as an infinity, becomes a string.
void print_json(const format::Value& value);
format::Value json_object(std::initializer_list<std::pair<const char*, format::Value>> members);

template <typename Items>
format::Value json_array(const Items& items) {
  return format::Value::list(format::List(items.begin(), items.end()));
}

/// "1 tensor", "2 tensors".
std::string count_text(int64_t count, std::string_view noun);

}  // namespace shardkit::cli
