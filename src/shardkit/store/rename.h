#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>

#include "shardkit/format/value.h"

namespace shardkit::store {

/// Gives a saved entry's dotted key the one under which it is wanted, or nothing to leave it out.
using Rename = std::function<std::optional<std::string>(const std::string& key)>;

/// Each name is a key or the part of one before a dot, and the longest that fits is replaced. The
/// empty name stands before every key.
Rename rename_by_prefix(const std::map<std::string, std::string>& names);

/// The tree with its entries under their new keys. The names of parameters in an optimizer's groups
/// follow their states. Throws if two entries get one key.
format::Value rename_entries(const format::Value& tree, const Rename& rename);

}  // namespace shardkit::store
