#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <string>
#include <vector>

#include "shardkit/format/value.h"
#include "shardkit/layout/box.h"

namespace shardkit::state {

using format::Dict;
using format::Value;

/// A box of a whole tensor, and where its elements are in the local tensor.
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
struct Leaf {
  at::Tensor local;
  layout::Shape shape;  ///< Of the whole tensor.
  std::vector<Part> parts;
  bool sharded = false;  ///< The same on all ranks, even if one of them holds everything.
  Role role = Role::kValue;

  /// A shard of a sharded module, or else a whole tensor.
  static Leaf of(const at::Tensor& tensor, Role role = Role::kValue);
  static Leaf whole(const at::Tensor& tensor, Role role = Role::kValue);
};

/// A tree of state. Its tensor leaves are positions in `tensors`, and copies share their memory.
struct StateDict {
  Value tree = Dict();
  std::vector<Leaf> tensors;
  /// The getters' note to `checkpoint::load` of what to fill, since a fresh optimizer has no state
  /// that shows how it is sharded. Its form is not part of the interface.
  Value request;

  /// Returns the node that stands for `leaf` in the tree.
  Value add(Leaf leaf);
  [[nodiscard]] const Leaf& leaf(const Value& node) const;
  /// This rank's part of the tensor under a key, or a dotted path. Throws if there is none.
  [[nodiscard]] const at::Tensor& tensor(const std::string& key) const;
  /// The keys of the root.
  [[nodiscard]] std::vector<std::string> keys() const;

  /// A copy of `node`, which belongs to `other`, with its tensors added here.
  Value adopt(Value node, const StateDict& other);
};

}  // namespace shardkit::state
