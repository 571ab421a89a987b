#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string>
#include <vector>

#include "shardkit/layout/box.h"

namespace shardkit::state {

/// A box of a full tensor, and where its elements are in the local tensor.
struct Part {
  layout::Box box;
  layout::Shape local_offsets;
};

enum class Role : uint8_t {
  kValue,      ///< Its owner defines it, so it may come back from a load in another shape.
  kParameter,  ///< Its shape is fixed.
  kBuffer,     ///< Its shape is fixed, and if ranks differ each one's is saved.
};

/// What this rank holds of one tensor. It shares the tensor's memory.
struct LocalTensor {
  at::Tensor local;
  layout::Shape shape;  ///< Of the full tensor.
  std::vector<Part> parts;
  bool sharded = false;  ///< The same on all ranks, even if one of them holds everything.
  Role role = Role::kValue;
  /// For Python: the position, in the StateDict, of a DTensor whose mesh and placements it gets.
  std::optional<size_t> placed_like;

  /// A shard of a sharded module, or else a full tensor.
  static LocalTensor of(const at::Tensor& tensor, Role role = Role::kValue);
  static LocalTensor full(const at::Tensor& tensor, Role role = Role::kValue);

  /// `other`, as a tensor that is sharded as this one is.
  [[nodiscard]] LocalTensor with(at::Tensor other) const;
  /// The view of `box`, which lies in the part.
  [[nodiscard]] at::Tensor view(const Part& part, const layout::Box& box) const;
  /// Whether it has the full shape of `target`, and all the elements that `target` has.
  [[nodiscard]] bool covers(const LocalTensor& target) const;
  /// Copies the elements that both hold.
  void copy_from(const LocalTensor& source) const;
  /// Throws, naming `path`, unless a checkpoint can hold it.
  void check_storable(const std::string& path) const;
};

}  // namespace shardkit::state
