#pragma once

// An optimizer's state under the keys "state.NAME.KEY" and "param_groups.NAME.KEY". Ranks that
// hold different parameters, as pipeline stages do, can merge these where they cannot merge groups.

#include <optional>
#include <string>

#include "shardkit/format/value.h"

namespace shardkit::state {

format::Value flatten_optimizer(const format::Value& nested);

/// The request for the flattened form, from that for the nested one.
format::Value flatten_optimizer_request(const format::Value& nested_request);

/// The nested form, with a group for each parameter that `nested_request` has. Others' entries are
/// passed over.
format::Value unflatten_optimizer(const format::Value& flat, const format::Value& nested_request);

/// The longest key of `prefixes` that, with a dot, begins `key`.
std::optional<std::string> longest_prefix(const format::Dict& prefixes, const format::Value& key);

}  // namespace shardkit::state
