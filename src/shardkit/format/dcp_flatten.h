#pragma once

#include <string>
#include <vector>

#include "shardkit/format/dcp_metadata.h"
#include "shardkit/format/pickle_writer.h"

namespace shardkit::format {

struct FlatState {
  struct Leaf {
    DcpEntry entry;  ///< With only its key and path.
    const Value* value;
  };

  std::vector<Leaf> leaves;
  std::vector<std::string> empty_mappings;  ///< Their keys. DCP has no place for them.
};

/// Flattens a tree exactly as DCP flattens the state that it is asked to load, so that keys match.
/// The result points into the tree. Throws if DCP cannot hold a key or a value.
FlatState flatten_as_dcp(const Value& tree, PickleWriter::Objects objects);

}  // namespace shardkit::format
