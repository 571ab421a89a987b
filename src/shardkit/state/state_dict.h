#pragma once

#include <string>
#include <vector>

#include "shardkit/state/request.h"

namespace shardkit::state {

using format::Dict;
using format::Value;
/// A tensor, as a leaf of a state tree.
using Leaf = LocalTensor;

/// A tree of state. Its tensor nodes are positions in `tensors`, and copies share their memory.
struct StateDict {
  Value tree = Dict();
  std::vector<LocalTensor> tensors;
  /// How `checkpoint::load` fills the tree. The getters set it; it is not part of the interface.
  Request request;

  /// Returns the node that stands for `tensor` in the tree.
  Value add(LocalTensor tensor);
  /// The tensor that a node of the tree stands for.
  [[nodiscard]] const LocalTensor& leaf(const Value& node) const;
  /// This rank's part of the tensor under a key, or a dotted path. Throws if there is none.
  [[nodiscard]] const at::Tensor& tensor(const std::string& key) const;
  /// The keys of the root.
  [[nodiscard]] std::vector<std::string> keys() const;

  /// A copy of `node`, which belongs to `other`, with its tensors added here.
  Value adopt(Value node, const StateDict& other);
};

}  // namespace shardkit::state
