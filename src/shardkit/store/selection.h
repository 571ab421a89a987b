#pragma once

#include <string>
#include <vector>

namespace shardkit::store {

/// Which entries to keep, and under what keys. A pattern is a shell glob; it matches a key, or the
/// part of a key before a dot, so "model" and "*.bias" both match "model.head.bias".
struct Selection {
  std::vector<std::string> include;  ///< If empty, everything.
  std::vector<std::string> exclude;
  /// Taken, with the dot after it, from the keys that begin so. Patterns see the keys before that.
  std::string strip_prefix;
};

}  // namespace shardkit::store
