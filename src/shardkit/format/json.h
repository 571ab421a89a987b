#pragma once

#include <cstdint>
#include <span>
#include <string>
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

// Writing is by appending, since a manifest and a header each list thousands of tensors.

/// `text` must be valid UTF-8.
void append_json_string(std::string& out, std::string_view text);
void append_json_int(std::string& out, int64_t number);
void append_json_ints(std::string& out, std::span<const int64_t> numbers);

}  // namespace shardkit::format
