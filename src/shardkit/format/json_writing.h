#pragma once

// For the codecs alone. Other layers do not see nlohmann's library, which is slow to compile.

#include <nlohmann/json.hpp>

#include "shardkit/format/value.h"

namespace shardkit::format {

/// It keeps members in order, and so takes time in proportion to an object's size to find one. Its
/// strings must be valid UTF-8.
using Json = nlohmann::ordered_json;

/// What `encode_tree` writes.
Json tree_to_json(const Value& tree);

}  // namespace shardkit::format
