#pragma once

// NumPy's arrays and scalars, as pickles hold them.

#include <optional>
#include <string_view>

#include "shardkit/format/pickle.h"
#include "shardkit/format/value.h"

namespace shardkit::format {

/// The array or scalar that a call builds, tagged. Nothing if it builds something else, or if the
/// elements are objects or records.
std::optional<Value> decode_numpy(const PickleNode& call, ExpansionBudget& budget);
bool is_numpy_global(std::string_view name);

}  // namespace shardkit::format
