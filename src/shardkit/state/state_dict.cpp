#include "shardkit/state/state_dict.h"

#include "shardkit/base/fail.h"
#include "shardkit/format/tree.h"

namespace shardkit::state {

Value StateDict::add(LocalTensor tensor) {
  tensors.push_back(std::move(tensor));
  return Value::tensor(tensors.size() - 1);
}

const LocalTensor& StateDict::leaf(const Value& node) const {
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
