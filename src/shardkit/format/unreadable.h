#pragma once

// Values of a foreign pickle that only running code could rebuild. They stay in the tree as tagged
// placeholders, so that the entries beside them load.

#include <string>
#include <vector>

#include "shardkit/format/value.h"

namespace shardkit::format {

bool is_unreadable(const Value& value);

struct Unreadable {
  std::string path;
  std::string reason;  ///< A sentence that names the path and the class.
};

/// The placeholders in a tree, those in keys and sets included.
std::vector<Unreadable> find_unreadable(const Value& tree);

/// Throws, naming the first few and the option that leaves them out, if the tree has any.
void refuse_unreadable(const Value& tree);

}  // namespace shardkit::format
