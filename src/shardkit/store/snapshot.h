#pragma once

#include <cstddef>
#include <vector>

#include "shardkit/base/dtype.h"
#include "shardkit/format/value.h"
#include "shardkit/layout/geometry.h"

namespace shardkit::store {

/// A box of a tensor and its elements: row-major, in host memory that the caller owns.
struct Piece {
  layout::Box box;
  const std::byte* data = nullptr;
};

/// What one rank holds of a tensor. Empty pieces are ignored.
struct LocalTensor {
  DType dtype = DType::kFloat32;
  layout::Shape shape;  ///< Of the whole tensor.
  std::vector<Piece> pieces;
  /// Replicas may differ, even in shape, and then each rank's is saved: for a module's buffers.
  bool may_differ = false;
};

/// One rank's state. The tree's tensor leaves are positions in `tensors`.
struct Snapshot {
  format::Value tree;
  std::vector<LocalTensor> tensors;
  /// Plain values may differ by rank, and then each rank's is saved. The same on all ranks.
  bool values_may_differ = false;
};

/// Throws, naming the key, if the snapshot of `rank` is malformed or exceeds the format's limits.
void check_snapshot(const Snapshot& snapshot, int rank);

}  // namespace shardkit::store
