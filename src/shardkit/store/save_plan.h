#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "shardkit/format/data_file.h"
#include "shardkit/store/merge_trees.h"

namespace shardkit::store {

/// One of this rank's pieces.
struct PiecePlace {
  size_t leaf = 0;  ///< A position in `MergedTree::leaves`.
  size_t piece = 0;
};

/// A piece whose box other pieces hold too. Over all the copies of a box the weights sum to zero,
/// so the weighted checksums do too if the copies are equal.
struct ReplicaCheck {
  PiecePlace place;
  int64_t weight = 0;
};

/// Who writes what, as one rank needs to know it. Plain data: it refers to no snapshot.
struct SavePlan {
  /// The same on all ranks. Rank r writes data file r, if it writes at all.
  std::vector<format::StoredTensor> tensors;
  std::map<format::CellId, PiecePlace> writes;
  std::vector<ReplicaCheck> replica_checks;
  bool any_replica_checks = false;  ///< On any rank.

  // What the plan was made from, for deciding whether it still stands.
  int rank = 0;
  int world_size = 0;
  std::string own_holdings;
  uint64_t all_holdings_checksum = 0;
};

/// Chooses a writer for every box from the merged holdings of all ranks. Each rank computes the
/// same choice on its own. Throws unless each tensor's distinct boxes cover it exactly.
SavePlan plan_save(std::string_view all_holdings, std::span<const std::string> names,
                   std::span<const Leaf> leaves, int rank, int world_size);

}  // namespace shardkit::store
