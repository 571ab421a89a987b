#pragma once

#include <cstdint>
#include <string_view>

#include "shardkit/format/value.h"

namespace shardkit::format {

struct JsonLimits {
  int max_depth = 16;
  /// Bounds memory: a value takes 64 bytes once parsed, and may take 2 in the text.
  int64_t max_values = int64_t{1} << 23;
};

/// Parses untrusted JSON into none, bool, int, float, string, list and dict. A repeated key is an
/// error.
Value parse_json(std::string_view text, const JsonLimits& limits = {});

bool is_utf8(std::string_view text);

}  // namespace shardkit::format
