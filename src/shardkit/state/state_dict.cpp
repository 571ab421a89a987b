#include "shardkit/state/state_dict.h"

#include "shardkit/base/fail.h"
#include "shardkit/comm/placement.h"
#include "shardkit/format/tree.h"

namespace shardkit::state {

Leaf Leaf::whole(const at::Tensor& tensor, Role role) {
  Leaf leaf{.local = tensor, .shape = tensor.sizes().vec(), .role = role};
  leaf.parts.push_back({layout::Box::whole(leaf.shape), layout::Shape(leaf.shape.size(), 0)});
  return leaf;
}

Leaf Leaf::of(const at::Tensor& tensor, Role role) {
  std::optional<comm::Placement> placement = comm::placement_of(tensor);
  if (!placement) return whole(tensor, role);
  const layout::Shape origin(placement->shape.size(), 0);
  return {tensor, std::move(placement->shape), {{std::move(placement->box), origin}}, true, role};
}

Value StateDict::add(Leaf leaf) {
  tensors.push_back(std::move(leaf));
  return Value::tensor(tensors.size() - 1);
}

const Leaf& StateDict::leaf(const Value& node) const {
  return tensors.at(node.tensor_index());
}

const at::Tensor& StateDict::tensor(const std::string& key) const {
  const Value* node = tree.as_dict().find(key);
  if (node == nullptr) {
    format::for_each_tensor(tree, [&](const std::string& path, const Value& found) {
      if (node == nullptr && path == key) node = &found;
    });
  }
  if (node == nullptr || !node->is(Value::Kind::kTensor)) {
    fail("the state dict has no tensor ", quote(key));
  }
  return leaf(*node).local;
}

std::vector<std::string> StateDict::keys() const {
  std::vector<std::string> keys;
  for (const Dict::Entry& entry : tree.as_dict()) keys.push_back(format::child_path("", entry.key));
  return keys;
}

Value StateDict::adopt(Value node, const StateDict& other) {
  format::map_tensors(node,
                      [&](size_t index) { return add(other.tensors.at(index)).tensor_index(); });
  return node;
}

}  // namespace shardkit::state
