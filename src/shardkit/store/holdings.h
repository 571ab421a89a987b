#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "shardkit/layout/grid.h"
#include "shardkit/store/merge_trees.h"

// Who holds which boxes. The ranks' messages are merged pairwise, and each merge describes regular
// sharding by rule, so a message's size depends on the number of tensors and not of ranks.

namespace shardkit::store {

/// What a run of ranks holds of one tensor. A cell's owners are ranks.
struct Holding {
  int64_t number = 0;
  DType dtype = DType::kFloat32;
  Sameness sameness = Sameness::kUnchecked;
  layout::Shape shape;
  std::vector<layout::Grid> grids;
};

std::string describe_holdings(std::span<const Leaf> leaves, int rank);

/// Throws if the two sides disagree on a tensor's dtype or shape. `names` are by tensor number.
std::string merge_holdings(std::string_view lower, std::string_view higher,
                           std::span<const std::string> names);

/// By ascending number.
std::vector<Holding> decode_holdings(std::string_view message);

}  // namespace shardkit::store
