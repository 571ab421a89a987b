#pragma once

#include <string>

#include "shardkit/format/json.h"
#include "shardkit/format/value.h"

namespace shardkit::format {

/// Room for any tree that `check_tree` accepts: a container takes two levels of JSON.
inline constexpr JsonLimits kTreeJsonLimits{.max_depth = (2 * kMaxDepth) + 8,
                                            .max_values = int64_t{1} << 26};

/// A tree as JSON that keeps every kind and every bit. docs/format.md has the encoding.
std::string encode_tree(const Value& tree);
Value decode_tree(std::string_view json);

/// The tree that parsed JSON stands for. It does not replace `check_tree`.
Value tree_from_json(const Value& json);

}  // namespace shardkit::format
