#pragma once

#include <cstdint>
#include <functional>

namespace shardkit::store {

/// Told the bytes done so far and in all. It may throw to stop the work.
using Progress = std::function<void(int64_t done, int64_t total)>;

}  // namespace shardkit::store
