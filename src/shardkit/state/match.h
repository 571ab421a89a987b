#pragma once

#include <vector>

#include "shardkit/state/findings.h"
#include "shardkit/state/state_dict.h"
#include "shardkit/store/source.h"

namespace shardkit::state {

/// One tensor to be read.
struct Fill {
  size_t stored = 0;    ///< A position in the source's tensors.
  size_t target = 0;    ///< A position in `Match::loaded.tensors`.
  bool is_new = false;  ///< The match allocated it.
};

struct Match {
  /// The state as it will be. Its tensors are the request's, in their places, and then new ones.
  StateDict loaded;
  std::vector<Fill> fills;
  Findings findings;
  /// Dotted keys. They are known if the match is partial.
  std::vector<std::string> missing;
  std::vector<std::string> passed_over;
};

/// Works out what loading `wanted` from `source` gives on one rank; request.h has the rules. It
/// reads no tensor, writes none, and does not communicate. If `partial`, what the source lacks
/// stays as it is.
Match match(const StateDict& wanted, const store::Source& source, int rank, int world_size,
            bool partial);

}  // namespace shardkit::state
