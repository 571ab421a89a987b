#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "shardkit/base/error.h"
#include "shardkit/format/value.h"
#include "shardkit/layout/box.h"

namespace shardkit {
class Channel;
}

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
  kBuffer,     ///< Its shape is fixed, and if ranks differ the lowest one's is saved.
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

  [[nodiscard]] at::Tensor view(const Part& part) const;
  /// Another tensor that is cut as this one is.
  [[nodiscard]] Leaf with(at::Tensor other) const;
};

/// A tree of state. Its tensor leaves are positions in `tensors`, and copies share their memory.
struct StateDict {
  Value tree = Dict();
  std::vector<Leaf> tensors;
  /// What a load must fill, if not `tree`; see request.h. A fresh optimizer has no state, so this
  /// is where its parameters' placements are.
  Value request;

  Value add(Leaf leaf);
  [[nodiscard]] const Leaf& leaf(const Value& node) const;
  /// This rank's part of the tensor under a key of the root. Throws if there is none.
  [[nodiscard]] const at::Tensor& tensor(const std::string& key) const;
  /// The keys of the root.
  [[nodiscard]] std::vector<std::string> keys() const;

  /// A copy of `node`, which belongs to `other`, with its tensors added here.
  Value adopt(Value node, const StateDict& other);
};

/// Throws, naming `path`, unless a checkpoint can hold the tensor.
void check_storable(const at::Tensor& tensor, const std::string& path);

/// Copies into `target` from `source`, which has its whole shape and holds all of its parts.
void copy_parts(const Leaf& target, const Leaf& source);
bool holds_parts_of(const Leaf& source, const Leaf& target);

/// What stands in the way of a load, and what the user should know of it: a line for each entry.
struct Findings {
  std::vector<std::string> problems;
  std::vector<std::string> warnings;

  /// Joins all ranks' lines, and throws on all if there is a problem. Every rank must call it.
  void agree(Channel& channel, std::string_view operation);
  void throw_problems(std::string_view operation) const;
};

}  // namespace shardkit::state
