#pragma once

#include <optional>
#include <string>

#include "shardkit/format/value.h"

namespace shardkit::format {

/// Exactly Python's `str(value)`, for a string, None, a bool, a 64-bit integer, a float, or a tuple
/// of these whose strings are printable ASCII with no quote or backslash. Otherwise nothing.
std::optional<std::string> python_str(const Value& value);

}  // namespace shardkit::format
