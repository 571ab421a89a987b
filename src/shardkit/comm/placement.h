#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <optional>

#include "shardkit/comm/mesh.h"
#include "shardkit/layout/geometry.h"

namespace shardkit::comm {

/// Which part of which full tensor a LibTorch module's shard is. In Python a DTensor says the same.
struct Placement {
  layout::Shape shape;
  layout::Box box;
  bool first_copy = true;  ///< False if a lower rank holds the same box.
  std::weak_ptr<MeshState> mesh;
};

/// Lets optimizers and checkpoints, which are handed bare tensors, know shards. It is forgotten
/// when the tensor dies.
void set_placement(const at::Tensor& shard, Placement placement);

/// Nothing for an ordinary tensor.
std::optional<Placement> placement_of(const at::Tensor& tensor);

/// For a parameter that the program has asked to keep out of its unit.
void set_ignored(const at::Tensor& parameter);
bool is_ignored(const at::Tensor& parameter);

}  // namespace shardkit::comm
