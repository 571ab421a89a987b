#pragma once

#include <deque>
#include <string>
#include <vector>

#include "shardkit/base/channel.h"
#include "shardkit/format/manifest.h"
#include "shardkit/store/merge_trees.h"

namespace shardkit::store {

/// The tensors that a save adds for buffers that differ by rank. Ranks that hold the same box of
/// such a buffer share one, with a row each, so the manifest does not grow with their number.
struct BufferStacks {
  std::vector<format::RankCopies> copies;  ///< The same on all ranks.
  std::deque<LocalTensor> rows;            ///< This rank's. They point into the snapshot.
};

/// Compares the ranks' buffers, and notes the outcome in their `leaves`. Appends the stacks to
/// `names`, and this rank's rows to `leaves`, which then point into the result. Every rank must
/// call it.
BufferStacks stack_differing_buffers(std::vector<Leaf>& leaves, std::vector<std::string>& names,
                                     Channel& channel);

}  // namespace shardkit::store
