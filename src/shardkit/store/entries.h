#pragma once

// A tree of state as people address it: entries under dotted keys.

#include <set>
#include <string>
#include <vector>

#include "shardkit/format/value.h"

namespace shardkit::store {

/// A tag adds nothing to a key.
const format::Value& without_tags(const format::Value& value);

struct Branch {
  format::Value key;  ///< A position for a list or a tuple, and "rank3" for a per-rank value.
  const format::Value* value;
};

/// What lies directly below a value, or nothing if the value is itself an entry: a tensor, a plain
/// value, or a list that holds no tensor and no mapping.
std::vector<Branch> branches_of(const format::Value& value);

struct Entry {
  std::string key;
  const format::Value* value;
};

/// In the tree's order. Two entries may have the same key: {"a.b": 1, "a": {"b": 2}}.
std::vector<Entry> list_entries(const format::Value& tree);

/// Which entries to keep, and under what keys. A pattern is a shell glob; it matches a key, or the
/// part of a key before a dot, so "model" and "*.bias" both match "model.head.bias".
struct Selection {
  std::vector<std::string> include;  ///< If empty, everything.
  std::vector<std::string> exclude;
  /// Taken, with the dot after it, from the keys that begin so. Patterns see the keys before that.
  std::string strip_prefix;
};

struct Selected {
  format::Value tree;               ///< Its tensor leaves keep their numbers.
  std::set<std::string> unmatched;  ///< The patterns, and the prefix, that matched nothing.
};

/// A list that loses items becomes a mapping from positions, so that the others keep their keys.
Selected select(const format::Value& tree, const Selection& selection);

}  // namespace shardkit::store
