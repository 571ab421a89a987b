#pragma once

// DCP flattens a tree into dotted keys. It thereby turns keys into strings, drops empty mappings,
// and leaves None in their places in a list. The state that a load fills shows what was there.

#include <string>
#include <utility>
#include <vector>

#include "shardkit/format/value.h"

namespace shardkit::state {

/// A key as DCP has it.
format::Value as_dcp_key(const format::Value& key);

/// Lists a checkpoint's containers as they were when saved. It changes nothing in other formats.
/// The pointers refer to the arguments.
class DcpQuirks {
 public:
  using Entry = std::pair<const format::Value*, const format::Value*>;

  explicit DcpQuirks(const std::string& format_name) : is_dcp_(format_name == "dcp") {}

  /// Whether the checkpoint would have no trace of this value.
  [[nodiscard]] bool drops(const format::Value& value) const;
  [[nodiscard]] std::vector<Entry> entries(const format::Dict& wanted,
                                           const format::Dict& saved) const;
  [[nodiscard]] std::vector<const format::Value*> items(const format::List& wanted,
                                                        const format::List& saved) const;

 private:
  bool is_dcp_;
};

}  // namespace shardkit::state
