#pragma once

#include <cstdint>
#include <vector>

#include "shardkit/base/channel.h"
#include "shardkit/format/manifest.h"
#include "shardkit/store/snapshot.h"

namespace shardkit::store {

/// What is known of the copies that several ranks hold of one box.
enum class Sameness : uint8_t {
  kUnchecked,  ///< They must be compared, and be equal.
  kEqual,
  kDifferent,  ///< The lowest rank's stands for all.
};

/// One of this rank's tensor leaves.
struct Leaf {
  int64_t number = 0;  ///< Its index in the merged tree.
  const LocalTensor* tensor = nullptr;
  Sameness sameness = Sameness::kUnchecked;
};

struct MergedTree {
  format::Value tree;        ///< The same on all ranks; its tensors are numbered in order.
  std::vector<Leaf> leaves;  ///< By ascending number. They point into the snapshot.
  std::vector<format::RankValue> rank_values;  ///< Those of all ranks.
};

/// Every rank must call it, with a snapshot that has passed `check_snapshot`. If the ranks hold
/// different values under one key, all throw, unless those are plain and `values_may_differ`. The
/// tree then has the lowest rank's.
MergedTree merge_trees(const Snapshot& snapshot, Channel& channel);

}  // namespace shardkit::store
