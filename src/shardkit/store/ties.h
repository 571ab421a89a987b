#pragma once

#include <string>
#include <vector>

#include "shardkit/store/merge_trees.h"

namespace shardkit::store {

/// Makes leaves share one tensor where, on every rank, both are one tensor of the snapshot or both
/// are absent. The tensors are numbered anew, and `names`, which has one for each, keeps the first
/// leaf's. Every rank must call it.
void share_tied_tensors(MergedTree& merged, std::vector<std::string>& names, Channel& channel);

}  // namespace shardkit::store
